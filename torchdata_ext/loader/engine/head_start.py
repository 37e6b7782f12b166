"""A pool whose idle workers can each begin one batch of the next epoch.

Such a batch is a guess, of which the supervisor knows nothing. If the worker's next real order is the same, the guess
answers it. Otherwise the guess is dropped, with any error or crash that it met, and the worker's random state
goes back.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import connection
from typing import Any

import numpy as np

from torchdata_ext.loader.engine.handle import WorkerProcess
from torchdata_ext.loader.engine.pool import Event
from torchdata_ext.loader.engine.processes import GRACE, TICK, ProcessPool
from torchdata_ext.loader.transport.records import Job, Key, Order, Outcome, Start
from torchdata_ext.loader.user_state import is_plain


@dataclass
class _Guess:
    """One worker's batch from an epoch that may never come."""

    key: Key | None
    order: Order
    undo: Start
    """What brings the worker back to where it would be without the guess."""
    is_due: bool = False
    """Whether an epoch with its key has begun."""
    outcome: Outcome | None = None


def _same(guessed: Order, real: Order) -> bool:
    ours, theirs = guessed.indices, real.indices
    if type(ours) is not type(theirs) or guessed._replace(indices=None) != real._replace(indices=None):
        return False
    return np.array_equal(ours, theirs) if type(ours) is np.ndarray else is_plain(theirs) and ours == theirs


class HeadStartPool(ProcessPool):
    """Worker processes that take guesses. Only map-style datasets without state may be given any."""

    def __init__(self, job: Job, context: Any) -> None:
        super().__init__(job, context)
        self._guesses: dict[int, _Guess] = {}

    def guess(self, worker: int, start: Start, order: Order, undo: Start) -> None:
        """Have a worker that owes no batch load one of the epoch `start`."""
        self._drop(worker)
        super().begin(worker, start)
        super().assign(worker, order)
        self._guesses[worker] = _Guess(start.key, order, undo)

    def drop_guesses(self) -> None:
        for worker in list(self._guesses):
            self._drop(worker)

    def begin(self, worker: int, start: Start) -> None:
        if guess := self._guesses.get(worker):
            if guess.key == start.key and not guess.is_due:
                guess.is_due, guess.undo = True, start
            else:
                self._drop(worker)
        super().begin(worker, start)

    def assign(self, worker: int, order: Order) -> Outcome | None:
        if guess := self._guesses.get(worker):
            if guess.is_due and _same(guess.order, order):
                return self._guesses.pop(worker).outcome  # Without one, `poll` will bring it as it does any other.
            self._drop(worker)
        return super().assign(worker, order)

    def poll(self, timeout: float) -> Iterator[Event]:
        events = super().poll(timeout)
        return (event for event in events if not self._keep(event)) if self._guesses else events

    def _keep(self, event: Event) -> bool:
        """Keep an event to ourselves if it is the end of a guess, and return whether it was."""
        guess = self._guesses.get(event.worker)
        if guess is None or guess.outcome is not None:
            return False
        guess.outcome = event.outcome
        if event.outcome is None:
            self._replace(event.worker, guess)  # If the batch is ever asked for, it will crash again and be reported.
        return True

    def _drop(self, worker: int) -> None:
        if (guess := self._guesses.get(worker)) is None:
            return
        handle, deadline = self.process(worker), time.monotonic() + GRACE
        while guess.outcome is None and time.monotonic() < deadline:
            handle.channel.flush()
            connection.wait([handle.channel.socket], TICK)
            for event in self._read(handle, dead=handle.exit_code is not None):
                self._keep(event)
            if worker not in self._guesses:
                return
        if guess.outcome is None or guess.outcome.retiring:
            self._replace(worker, guess)
        else:
            del self._guesses[worker]
            handle.unheard = guess.outcome.notices
            handle.begin(guess.undo)
            self._watch_outbox(handle)

    def _replace(self, worker: int, guess: _Guess) -> None:
        self.stop(worker, GRACE if guess.outcome else 0)
        super().begin(worker, guess.undo)

    def _remove(self, worker: int) -> WorkerProcess:
        self._guesses.pop(worker, None)
        return super()._remove(worker)

    def close(self, grace: float) -> None:
        self._guesses = {}
        super().close(grace)
