"""What we assume of the Trainer's private `_run_epoch`. A test checks it."""

import inspect
from typing import Any


def can_resize_an_epoch() -> bool:
    """Whether the Trainer runs each epoch through a method whose arguments we can change."""
    from transformers import Trainer

    run_epoch = getattr(Trainer, "_run_epoch", None)
    if run_epoch is None:
        return False
    names = inspect.signature(run_epoch).parameters.keys()
    return {"epoch", "epochs_trained", "steps_in_epoch"} <= names


def resize_first_epoch(arguments: dict[str, Any], extra_batches: int) -> None:
    """Lengthen the epoch in the arguments of `_run_epoch`, if it is this run's first."""
    if arguments["epoch"] == arguments["epochs_trained"]:
        arguments["steps_in_epoch"] += extra_batches
