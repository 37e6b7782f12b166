"""Ending OpenBLAS's pool of threads, for which it has no public call."""

from typing import Any


def end_threads(library: Any) -> None:
    """End the threads of a library of threadpoolctl's, if it is OpenBLAS with a pool of its own.

    OpenBLAS does just this before each fork, and starts them again when they are needed.
    """
    if library.internal_api == "openblas" and library.threading_layer == "pthreads":
        shut_down = getattr(library.dynlib, "blas_thread_shutdown_", None)
        if shut_down is not None:
            shut_down()
