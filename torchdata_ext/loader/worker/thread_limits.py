"""One thread for each of a worker's numeric libraries, as torch gives its own.

Otherwise every worker would start a thread for every core. A number that the user has set stays.
"""

import functools
import os
import sys
from typing import Any

from torchdata_ext.compat import openblas
from torchdata_ext.system.threads import usable_cores

# Each library's own variable, by threadpoolctl's name for it. All of them also heed OpenMP's.
_VARIABLES = {
    "openmp": "OMP_NUM_THREADS",
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "accelerate": "VECLIB_MAXIMUM_THREADS",
}
_OPENCV = "OPENCV_FOR_THREADS_NUM"
_OPENBLAS_MOST = 64


@functools.lru_cache(1)
def _libraries(modules: int) -> list[Any]:
    try:
        import threadpoolctl
    except ImportError:  # A checkout runs with only torch, NumPy and h5py.
        return []
    return threadpoolctl.ThreadpoolController().lib_controllers


def loaded_libraries() -> list[Any]:
    """Return the numeric libraries. Call it before forking, so that no worker need search."""
    return _libraries(len(sys.modules))


def _is_default(count: int) -> bool:
    """Return whether a library would choose so many threads: one for each core, real or not."""
    cores = usable_cores(), os.cpu_count() or 1
    return count in (*cores, *(one // 2 for one in cores), _OPENBLAS_MOST)


def limit_threads() -> None:
    """Limit the libraries that are loaded, and through the environment those that will be."""
    if not os.environ.get(_VARIABLES["openmp"]):
        for library in loaded_libraries():
            is_set = os.environ.get(_VARIABLES.get(library.internal_api, ""))
            if not is_set and library.num_threads > 1 and _is_default(library.num_threads):
                library.set_num_threads(1)
                # That starts OpenBLAS's pool anew after a fork. Its idle threads would also keep a
                # report from seeing that a hung worker has no thread to wait for.
                openblas.end_threads(library)
        for name in _VARIABLES.values():
            os.environ[name] = os.environ.get(name) or "1"
    if not os.environ.get(_OPENCV):
        os.environ[_OPENCV] = "1"
        opencv: Any = sys.modules.get("cv2")
        if hasattr(opencv, "setNumThreads") and opencv.getNumThreads() == opencv.getNumberOfCPUs():
            # This means no threads. With 1 it would wait for ever for those of the parent to end.
            opencv.setNumThreads(0)
