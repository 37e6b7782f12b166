"""Keeping our loader inside frameworks that would swap it for torch's.

`prepare_loader` puts it back inside Accelerate's wrapper, and `LoaderTrainer` does the same for the
Hugging Face Trainer. Each framework is imported only when it is used.
"""

from typing import Any

from torchdata_ext.integrations._accelerate import prepare_loader

__all__ = ["LoaderTrainer", "prepare_loader"]


def __getattr__(name: str) -> Any:
    if name != "LoaderTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchdata_ext.integrations._trainer import LoaderTrainer

    return LoaderTrainer
