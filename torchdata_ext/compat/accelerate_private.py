"""Every private name of Accelerate's loader wrappers that we use. A test checks each."""

from collections.abc import Callable
from typing import Any


def mark_prepared(prepared: Any) -> None:
    """Make `accelerator.prepare_data_loader` register this wrapper, and not wrap it again."""
    prepared._is_accelerate_prepared = True


def keep_last_step_whole(prepared: Any) -> None:
    """Stop `gather_for_metrics` from cutting the last step as if it had shared out the data."""
    prepared._drop_last = True


def call_to_note_state(prepared: Any, note: Callable[[], None]) -> None:
    """Have the wrapper call `note` wherever it would take its loader's state."""
    prepared._update_state_dict = note


def call_before_each_step(dispatcher: Any, note: Callable[[], None]) -> None:
    """Have a dispatching wrapper call `note` before it reads the batches of all ranks."""

    def fetch_batches(iterator: Any) -> Any:
        note()
        return type(dispatcher)._fetch_batches(dispatcher, iterator)

    dispatcher._fetch_batches = fetch_batches
