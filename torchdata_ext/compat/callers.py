"""Telling from the stack which framework is calling, where it says so in no other way."""

import sys
from collections.abc import Iterator
from types import FrameType

from torch.utils.data import DistributedSampler


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_sharding() -> bool:
    """Tell whether Accelerate or a wrapper like Lightning's calls, to keep one rank's share."""
    for frame in _frames():
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            return True
        is_method = "self" in frame.f_code.co_varnames
        if is_method and issubclass(type(frame.f_locals.get("self")), DistributedSampler):
            return True
    return False


def _in_module(frame: FrameType, suffix: str) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return name.startswith(("lightning.", "pytorch_lightning.")) and name.endswith(suffix)


def is_lightning_fitting() -> bool:
    """Whether the nearest of Lightning's loops is the one that trains."""
    for frame in _frames():
        if _in_module(frame, ".evaluation_loop") or _in_module(frame, ".prediction_loop"):
            return False
        if _in_module(frame, ".fit_loop"):
            return True
    return False


def is_lightning_prefetching() -> bool:
    """Tell whether Lightning takes this batch early, and so stays one ahead of its step."""
    prefetches = any(
        frame.f_code.co_name == "__iter__" and _in_module(frame, ".fetchers") for frame in _frames()
    )
    return prefetches and is_lightning_fitting()


def is_deepspeed_strategy() -> bool:
    """From a method: whether it is Lightning's DeepSpeed strategy that called it."""
    return sys._getframe(2).f_globals.get("__name__", "").endswith(".strategies.deepspeed")
