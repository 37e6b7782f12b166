"""Warnings that point at the user's code, however deep in ours they arise."""

import os
import sys
import warnings

import torch

from torchdata_ext.core.display import printable

_LIBRARIES = tuple(
    os.path.join(os.path.dirname(path), "") for path in (os.path.dirname(__file__), torch.__file__)
)


def warn(text: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the first line on the stack that is neither ours nor torch's."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(text), category, stacklevel=level)
