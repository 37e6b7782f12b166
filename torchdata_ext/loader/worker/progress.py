"""How far one copy of the dataset has come, and how to bring another copy to the same place."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torchdata_ext.diagnostics.exceptions import describe_error
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import MapCursor, SeedKey, StreamCursor, UserState
from torchdata_ext.loader.transport.messages import BatchRequest, EpochCall, EpochStart
from torchdata_ext.loader.user_state import StateThrottle, is_stateful, is_storable, tell_epoch
from torchdata_ext.loader.worker.fetcher import Fetcher
from torchdata_ext.loader.worker.generators import PrivateGenerators

_CursorKind = TypeVar("_CursorKind", MapCursor, StreamCursor)


def _pickled_state(holder: Any) -> bytes | None:
    if is_stateful(holder):
        return pickle.dumps(holder.state_dict())
    return None


class Progress(Generic[_CursorKind]):
    """What both kinds of dataset share: the random state, and the user's state with its anchor."""

    def __init__(self, config: Config, *, in_worker: bool) -> None:
        self._config, self._in_worker = config, in_worker
        self.recoverable = True
        """Whether another copy of the dataset could take over from this one."""
        self._stateful = is_stateful(config.dataset)
        self._throttle = StateThrottle()
        self._key: SeedKey | None = None
        self._count = self._behind = 0
        self._has_begun = False
        self._state: UserState | None = None
        self._anchor: UserState | None = None
        self._anchor_streams: random_state.RandomState | None = None
        self._problem: str | None = None
        # What was restored, until the next batch. A dataset may not report a loaded state until it
        # has moved on.
        self._restored: _CursorKind | None = None

    def catch_up(self, start: EpochStart) -> None:
        """Give a late worker's dataset the `set_epoch` calls that the other copies have had."""
        epochs = start.missed_epochs
        if start.told and start.cursor is not None and start.cursor.over:
            epochs = epochs[:-1]  # `begin` makes the last call, after it has loaded the cursor.
        for call in epochs:
            self._repeat(call)

    def _repeat(self, call: EpochCall) -> None:
        with random_state.preserved():
            random_state.restore(call.streams)
            tell_epoch(self._config.dataset, call.epoch)

    def begin(self, start: EpochStart) -> None:
        """Start an epoch. Raise if it must go on exactly where the cursor left off, and can't."""
        raise NotImplementedError

    def go_back(self, cursor: _CursorKind) -> None:
        """Return to a cursor of this epoch, to try a batch again."""
        raise NotImplementedError

    def fetch(self, request: BatchRequest, positions: list[int] | None) -> Any:
        """Make a batch, from only the indices at `positions` if those are given."""
        raise NotImplementedError

    def after_batch(self, request: BatchRequest, *, clean: bool) -> None:
        """Note that a request is done. It is `clean` if one plain `fetch` did it."""
        raise NotImplementedError

    def _present(self, streams: random_state.RandomState | None) -> _CursorKind:
        raise NotImplementedError

    def cursor(self) -> _CursorKind:
        streams = random_state.capture() if self._key is None else None
        if self._restored is not None:
            return self._restored._replace(streams=streams)
        return self._present(streams)

    def _tell_epoch(self, start: EpochStart) -> bool:
        """Repeat a `set_epoch` that this copy missed, or its state undid. Say whether we did."""
        missed = self._has_begun or (start.cursor is not None and start.cursor.over)
        self._has_begun = True
        if start.told is None or not missed:
            return False
        self._repeat(start.told)
        return True

    def _seeded(
        self,
        key: SeedKey | None,
        labels: tuple[int | str, ...],
        action: Callable[[], Any],
    ) -> Any:
        if key is None:
            return action()
        # In the training process we only borrow the random state.
        with contextlib.nullcontext() if self._in_worker else random_state.preserved():
            random_state.seed_from(*key, *labels)
            return action()

    def _take_state(self, iterator: Any = None) -> UserState | None:
        if iterator is self._config.dataset:
            iterator = None
        try:
            with self._throttle.timing():
                state = UserState(
                    dataset=_pickled_state(self._config.dataset),
                    iterator=_pickled_state(iterator),
                )
        except Exception as error:
            # Whoever never asks for state must not be stopped by it.
            self._problem = describe_error(error)
            return None
        self._problem = None
        return state

    def _move_anchor(self) -> None:
        """Before a batch, make the present state the anchor, if we have taken it."""
        if self._state is not None:
            self._anchor, self._state, self._behind = self._state, None, 0
            self._anchor_streams = random_state.capture() if self._key is None else None

    def _load(self, holder: Any, state: bytes | None) -> None:
        if state is not None:
            # A state may hold the global generators, which we restore ourselves and at their own
            # time.
            with random_state.preserved():
                holder.load_state_dict(pickle.loads(state))


class MapProgress(Progress[MapCursor]):
    """The progress of a map-style dataset, which is only its state.

    The training process has its place.
    """

    def __init__(self, config: Config, fetcher: Fetcher, *, in_worker: bool) -> None:
        super().__init__(config, in_worker=in_worker)
        self._fetcher = fetcher
        self._requests: list[tuple[int, Any]] = []
        self._generators = PrivateGenerators(config)
        self._is_first_batch = True

    def begin(self, start: EpochStart) -> None:
        self._key, self._count = start.key, 0
        self._state = self._anchor = self._restored = None
        self._generators.give_back()  # The dataset's `set_epoch` may draw from them.
        if isinstance(start.cursor, MapCursor):
            self.go_back(start.cursor)
        if self._tell_epoch(start):
            self._restored = None
        self._generators.is_outdated = True

    def go_back(self, cursor: MapCursor) -> None:
        if cursor.state is not None:
            self._load(self._config.dataset, cursor.state.dataset)
        elif cursor.anchor is not None:
            self._load(self._config.dataset, cursor.anchor.dataset)
            with random_state.preserved():
                random_state.restore(cursor.anchor_streams)
                for number, indices in cursor.requests[: cursor.behind]:
                    self._fetch(cursor.key, number, indices, None)
        random_state.restore(cursor.streams)
        self._generators.restore(cursor.generators)
        self._count = 0
        self._restored = cursor if cursor.state or cursor.anchor else None

    def _fetch(
        self,
        key: SeedKey | None,
        number: int,
        indices: Any,
        positions: list[int] | None,
    ) -> Any:
        if key is not None and self._generators.is_outdated:
            self._generators.find()
        batch = self._seeded_fetch(key, number, indices, positions)
        if self._is_first_batch:
            self._is_first_batch, self._generators.is_outdated = False, True
            # A generator that the dataset made on first use wasn't seeded in time. Loading again
            # would move a state.
            if key is not None and self._generators.find() and not self._stateful:
                return self._seeded_fetch(key, number, indices, positions)
        return batch

    def _seeded_fetch(
        self,
        key: SeedKey | None,
        number: int,
        indices: Any,
        positions: list[int] | None,
    ) -> Any:
        if key is None:
            return self._fetcher.fetch(indices, positions)
        self._generators.seed((*key, number), indices)
        try:
            return self._seeded(key, (number,), lambda: self._fetcher.fetch(indices, positions))
        finally:
            # A state or the training loop would see our seeds.
            if self._stateful or not self._in_worker:
                self._generators.give_back()

    def fetch(self, request: BatchRequest, positions: list[int] | None) -> Any:
        indices = request.indices
        if positions is not None and self._config.batched:
            everything = list(indices)
            indices = [everything[position] for position in positions]
        if self._state is not None:
            self._move_anchor()
            self._requests = []
        if self._key is None and not self._is_first_batch:  # There is nothing to seed or to find.
            return self._fetcher.fetch(indices, positions)
        return self._fetch(self._key, request.number, indices, positions)

    def after_batch(self, request: BatchRequest, *, clean: bool) -> None:
        if not self._stateful:
            return
        self._count += 1
        self._state = self._restored = None
        has_anchor = self._in_worker and self._count > 1 and self._anchor is not None
        can_replay = has_anchor and clean and is_storable(request.indices)
        if can_replay and not self._throttle.is_due():
            self._requests.append((request.number, request.indices))
            self._behind += 1
        else:
            self._anchor = None  # The next cursor takes the state itself.

    def _present(self, streams: random_state.RandomState | None) -> MapCursor:
        if not self._stateful:
            return MapCursor(
                streams=streams,
                generators=self._generators.capture() if self._key is None else None,
            )
        if self._state is None and self._anchor is not None:
            return MapCursor(
                streams=streams,
                key=self._key,
                anchor=self._anchor,
                anchor_streams=self._anchor_streams,
                behind=self._behind,
                requests=self._requests,
            )
        # The training loop may have changed its own copy.
        if self._state is None or not self._in_worker:
            self._state = self._take_state()
        return MapCursor(streams=streams, state=self._state, problem=self._problem)
