"""Builds the compiled kernels, if there is a compiler for them.

The metadata lives in pyproject.toml.
"""

import sysconfig
from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "torchdata_ext.kernels._compiled",
    sorted(glob("torchdata_ext/kernels/c/*.c")),
    depends=sorted(glob("torchdata_ext/kernels/c/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("PY_SSIZE_T_CLEAN", None)],
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-fvisibility=hidden", "-fno-strict-aliasing"],
    py_limited_api=True,
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup()  # Free-threaded Python lacks this ABI, and would turn the GIL on to import the kernels.
else:
    setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
