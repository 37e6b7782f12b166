"""Bringing an iterable dataset back to its place, and checking that it got there."""

import contextlib
from typing import Any

from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import Digests, SeedKey, StreamCursor, UserState
from torchdata_ext.loader.transport.messages import BatchRequest, EpochStart, LoadedStates
from torchdata_ext.loader.user_state import SAVE_EACH, inexact_resume, is_stateful
from torchdata_ext.loader.worker.fetcher import Exhausted, StreamFetcher
from torchdata_ext.loader.worker.progress import Progress

_MOST_REPLAYED = 100_000
"""With `exact=False`, the most samples that a worker reads again for an incomplete state."""

_INCOMPLETE_STATE = (
    "The dataset doesn't give the samples that it gave before. Its state_dict() leaves something "
    "out, such as a shuffle buffer or a private random generator."
)
_NO_STATE = (
    "The dataset has no state_dict(), and gives other samples when it is read again. Seed it, or "
    "give it state_dict() and load_state_dict(). If it draws from the global random streams, give "
    'the loader seeding="batch".'
)
_OWN_STREAM = (
    "The state is another rank's, and this rank's stream depends on a state or on random numbers "
    f'of its own. {SAVE_EACH} If it only draws from the global streams, seeding="batch" and one '
    "seed are enough."
)


class StreamProgress(Progress[StreamCursor]):
    """The progress of an iterable dataset.

    Its state may be incomplete, so each return to a place is checked.
    """

    def __init__(
        self,
        config: Config,
        worker: int,
        fetcher: StreamFetcher,
        loads: LoadedStates,
        *,
        in_worker: bool,
    ) -> None:
        super().__init__(config, in_worker=in_worker)
        self._worker, self._fetcher = worker, fetcher
        self._loads, self._batch_size = loads, config.batch_size or 1
        self._origin: random_state.RandomState | None = None
        self._origin_state: bytes | None = None
        self._digests = Digests()
        self._awaits_echo = False

    def begin(self, start: EpochStart) -> None:
        cursor, self._key = start.cursor or StreamCursor(), start.key
        assert isinstance(cursor, StreamCursor)
        if cursor.is_foreign and start.exact:
            cursor = self._own_cursor(start, cursor)
            start = start._replace(cursor=cursor)
            if cursor.is_midway:
                self._has_begun = True
                return self._replay_own_stream(cursor)
        elif cursor.is_foreign:
            cursor = cursor._replace(digests=None)
        if cursor.is_midway:
            self._has_begun = True
            if start.replacing:
                return self.go_back(cursor)
            if not self._return_to(cursor, at_any_cost=start.exact) and start.exact:
                raise inexact_resume(self._why_different())
            return None
        self._loads.may_be_spent |= self._load_final_state(cursor)
        told = self._tell_epoch(start)
        random_state.restore(cursor.streams)
        self._origin = random_state.capture() if self._key is None else None
        if cursor.state is not None and not told:
            self._origin_state = cursor.state.dataset
        else:
            self._origin_state = self._dataset_state() if self._stateful else None
        self._problem = None  # It may have no state before iter().
        self._loads.untouched = self._loads.untouched or self._origin_state
        self._state = self._anchor = self._anchor_streams = self._restored = None
        self._behind, self._digests = 0, Digests()
        return self._open(self._key, 0)

    def _own_cursor(self, start: EpochStart, foreign: StreamCursor) -> StreamCursor:
        """Return a cursor that begins from this copy's own state, or raise if that is in doubt.

        Another rank's state may hold its place in its own share. So we go by our own start, once we
        have seen that it gives the same first batch as that rank's start does here, with other
        random numbers wherever ours are unknown.
        """
        own = self._dataset_state() if self._stateful else None
        if foreign.is_midway:
            origin = random_state.capture() if self._key is None else None
            ours = StreamCursor(
                key=self._key,
                asked=foreign.asked,
                ended=foreign.ended,
                origin=origin,
                origin_state=own,
            )
        elif own is None or foreign.state == UserState(own):
            return StreamCursor()
        else:
            ours = StreamCursor(state=UserState(own), key=self._key)
        with random_state.preserved():
            our_batch = self._first_batch(start, ours)
            random_state.seed_from("trial")
            is_alike = our_batch == self._first_batch(start, foreign)
        if not is_alike:
            raise inexact_resume(_OWN_STREAM)
        return ours

    def _first_batch(self, start: EpochStart, cursor: StreamCursor) -> int | None:
        """Return the digest of the first batch of the epoch that the cursor is in or before."""
        if cursor.is_midway:
            self._from_origin(cursor)
        else:
            self._loads.may_be_spent = self._load_final_state(cursor)
            if start.told:
                self._repeat(start.told)
            self._open(cursor.key or self._key, 0)
        return self._replay(cursor, 1)[0]

    def _replay_own_stream(self, cursor: StreamCursor) -> None:
        """Pass over as many batches as the other rank's worker had made."""
        self._from_origin(cursor)
        first, last = self._replay(cursor, cursor.asked)
        if self._config.num_workers > 1 and (cursor.ended or self._fetcher.ended):
            raise inexact_resume(
                f"The state is another rank's, from after a worker's stream had ended. {SAVE_EACH}",
            )
        self._origin, self._origin_state = cursor.origin, cursor.origin_state
        self._state = self._anchor = self._anchor_streams = self._restored = None
        self._behind = cursor.asked
        self._digests = Digests(first=first, anchored=first, last=last)

    def _dataset_state(self) -> bytes | None:
        state = self._take_state()
        return None if state is None else state.dataset

    def _why_different(self) -> str:
        return _INCOMPLETE_STATE if self.recoverable else _NO_STATE

    def _open(self, key: SeedKey | None, count: int) -> None:
        fetcher = self._fetcher
        fetcher.iterator = self._seeded(
            key,
            (self._worker, "iter"),
            lambda: iter(self._config.dataset),
        )
        self._count, fetcher.ended = count, False
        self.recoverable = self._stateful or is_stateful(fetcher.iterator)

    def _load(self, holder: Any, state: bytes | None) -> None:
        loads = self._loads
        if state is not None and holder is self._config.dataset and loads.untouched is None:
            loads.untouched = self._dataset_state()
        super()._load(holder, state)

    def _load_final_state(self, cursor: StreamCursor) -> bool:
        """Give the dataset the state in which an epoch left it. Return whether there was any."""
        if cursor.state is not None:
            self._load(self._config.dataset, cursor.state.dataset)
            return cursor.state.dataset is not None
        if self._stateful and cursor.behind:
            with random_state.preserved():
                self._from_anchor(cursor)
        return False

    def go_back(self, cursor: StreamCursor) -> None:
        if not self._return_to(cursor, at_any_cost=True):
            raise RuntimeError(
                f"The work can't be done again without changing the data. {self._why_different()}",
            )

    def _return_to(self, cursor: StreamCursor, *, at_any_cost: bool) -> bool:
        """Go as near to a cursor as we can, and return whether that is exactly there."""
        exact = True
        if not cursor.ended:
            exact = self._find_place(cursor, at_any_cost=at_any_cost)
        elif self._config.persistent_workers or not self._in_worker:
            self._loads.may_be_spent = self._load_final_state(cursor)
        random_state.restore(cursor.streams)
        self._count, self._fetcher.ended, self._restored = cursor.asked, cursor.ended, cursor
        self._state = cursor.state
        self._anchor = cursor.anchor
        self._anchor_streams = cursor.anchor_streams
        self._origin, self._origin_state = cursor.origin, cursor.origin_state
        self._behind, self._digests = cursor.behind, cursor.digests or Digests()
        return exact

    def _find_place(self, cursor: StreamCursor, *, at_any_cost: bool) -> bool:
        """Try the ways back, the shortest first. Return whether one gave the right batches.

        If none did, this leaves the dataset as near as it can: at its state, or else its anchor.
        """
        wanted, state = cursor.digests, cursor.state
        if wanted is None:  # There is nothing to check a way by, so we trust the shortest.
            self._go_near(cursor)
            return True
        anchored, last = self._from_anchor(cursor)
        state_works = wanted.anchored in (None, anchored)
        # A last batch that raised has no digest, and the one after the anchor must do.
        arrived = state_works if wanted.last is None else last == wanted.last
        if arrived or not cursor.behind:
            return True
        if state_works and state is not None and not self._in_worker:
            # The loop's own draws between batches make later augmentations differ. That's no fault.
            self._go_near(cursor)
            return True
        is_affordable = at_any_cost or cursor.asked * self._batch_size <= _MOST_REPLAYED
        tries_origin = cursor.anchor is not None and is_affordable  # No anchor means that we have.
        if tries_origin and self._replays_from_origin(cursor, wanted):
            return True
        if tries_origin or state is not None:  # Otherwise we are still where the anchor led.
            self._go_near(cursor)
        return False

    def _go_near(self, cursor: StreamCursor) -> None:
        """Take the shortest way back, without a check."""
        if cursor.state is not None:
            self._from_state(cursor, cursor.state, cursor.asked)
        else:
            self._from_anchor(cursor)

    def _replays_from_origin(self, cursor: StreamCursor, wanted: Digests) -> bool:
        """Make the epoch's batches again, and tell whether the first and last are the same."""
        self._from_origin(cursor)
        first, _ = self._replay(cursor, 1)
        if first != wanted.first:
            return False
        _, last = self._replay(cursor, cursor.asked - 1)
        return last == wanted.last

    def _from_origin(self, cursor: StreamCursor) -> None:
        self._load(self._config.dataset, cursor.origin_state)
        random_state.restore(cursor.origin)
        self._loads.may_be_spent, self._awaits_echo = cursor.origin_state is not None, False
        self._loads.echo = None
        self._open(cursor.key or self._key, 0)

    def _from_state(self, cursor: StreamCursor, state: UserState, count: int) -> None:
        """Load in torchdata's order: the dataset, `iter()`, and its result, which may be itself."""
        dataset = self._config.dataset
        self._load(dataset, state.dataset)
        random_state.restore(cursor.origin)
        self._open(cursor.key or self._key, count)
        iterator = self._fetcher.iterator
        self._load(iterator, state.dataset if iterator is dataset else state.iterator)
        self._loads.may_be_spent, self._awaits_echo = False, state.dataset is not None

    def _from_anchor(self, cursor: StreamCursor) -> tuple[int | None, int | None]:
        if cursor.anchor is None:
            self._from_origin(cursor)
            if cursor.anchor_streams is None or cursor.asked < 2:
                return self._replay(cursor, cursor.asked)
            first, _ = self._replay(cursor, cursor.asked - 1)
            random_state.restore(cursor.anchor_streams)
            return first, self._replay(cursor, 1)[1]
        self._from_state(cursor, cursor.anchor, cursor.asked - cursor.behind)
        random_state.restore(cursor.anchor_streams)
        return self._replay(cursor, cursor.behind)

    def _replay(self, cursor: StreamCursor, count: int) -> tuple[int | None, int | None]:
        """Make `count` batches and drop them. Return the digests of the first and the last."""
        first = None
        for number in range(count):
            with contextlib.suppress(Exception):  # Errors were raised the first time.
                self._next(cursor.key or self._key)
            self._count += 1
            first = first if number else self._fetcher.digest
        return first, self._fetcher.digest

    def _next(self, key: SeedKey | None) -> Any:
        loads = self._loads
        if not self._count and (loads.may_be_spent or loads.echo):
            return self._first_after_a_load(key)
        try:
            return self._one_batch(key)
        finally:
            if self._awaits_echo:
                self._awaits_echo, loads.echo = False, self._dataset_state()

    def _one_batch(self, key: SeedKey | None) -> Any:
        return self._seeded(
            key,
            (self._worker, self._count),
            lambda: self._fetcher.fetch(self._batch_size),
        )

    def _first_after_a_load(self, key: SeedKey | None) -> Any:
        """Make an epoch's first batch. Hugging Face's datasets redo an old load, which we undo."""
        loads, before = self._loads, random_state.capture()
        was_at_end, loads.may_be_spent = loads.may_be_spent, False
        for attempt in range(2 if was_at_end else 1):
            if attempt:
                self._open(key, 0)
            with contextlib.suppress(Exhausted):
                batch = self._one_batch(key)
                if loads.echo is None or loads.echo != self._dataset_state():
                    return batch
                break
        if loads.untouched is not None:
            self._load(self._config.dataset, loads.untouched)
            loads.echo, self._origin_state = None, loads.untouched
            random_state.restore(before)
        self._open(key, 0)
        return self._one_batch(key)

    def fetch(self, request: BatchRequest, positions: list[int] | None) -> Any:
        if not self._fetcher.ended:
            self._move_anchor()
        if not (self.recoverable or self._in_worker or self._key):
            # The training step draws between batches, so only with these can the last batch be made
            # again.
            self._anchor_streams = random_state.capture()
        return self._next(self._key)

    def after_batch(self, request: BatchRequest, *, clean: bool) -> None:
        self._count = self._count + 1
        self._behind = self._behind + 1
        self._restored = None
        (first, anchored, _), last = self._digests, self._fetcher.digest
        if self._count == 1:
            first = last
        if self._behind == 1:
            anchored = last
        self._digests = Digests(first=first, anchored=anchored, last=last)
        is_due = self._count == 1 or not clean or self._throttle.is_due()
        if self.recoverable and self._state is None and is_due:
            self._state = self._take_state(self._fetcher.iterator)

    def _present(self, streams: random_state.RandomState | None) -> StreamCursor:
        if self.recoverable and self._state is None and self._count and not self._in_worker:
            self._state = self._take_state(self._fetcher.iterator)
        return StreamCursor(
            streams=streams,
            state=self._state,
            problem=self._problem,
            key=self._key,
            anchor=self._anchor,
            anchor_streams=self._anchor_streams,
            behind=self._behind,
            asked=self._count,
            ended=self._fetcher.ended,
            origin=self._origin,
            origin_state=self._origin_state,
            digests=self._digests,
        )
