"""Cursors, which say where one copy of a dataset stood after a batch, and their stored form.

A cursor is all that a new worker needs to carry on from there, so resuming and retrying are one
operation. A costly `state_dict()` isn't taken after every batch. The way back is then to load the
anchor, which is an earlier state, and to make the batches since then again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchdata_ext.loader.random_state import RandomState
from torchdata_ext.loader.user_state import (
    decode_state,
    decode_streams,
    encode_state,
    encode_streams,
    from_plain,
    to_plain,
)

SeedKey = tuple[int, int, int]
"""Seed, epoch and rank, from which `seeding="batch"` derives its random state."""

_NOT_BEGUN = -1


class UserState(NamedTuple):
    """The pickled `state_dict()` of a dataset and that of its iterator, where they have one."""

    dataset: bytes | None = None
    iterator: bytes | None = None


class Digests(NamedTuple):
    """Short hashes of three of a stream's batches, which show whether it is back in its place."""

    first: int | None = None
    """Of the epoch's first batch."""
    anchored: int | None = None
    """Of the batch after the anchor."""
    last: int | None = None


class MapCursor(NamedTuple):
    """The cursor of a map-style dataset, which is only its state. The feed has its place."""

    streams: RandomState | None = None
    state: UserState | None = None
    """The present state, if it was taken."""
    problem: str | None = None
    """Why `state_dict()` failed."""
    key: SeedKey | None = None
    anchor: UserState | None = None
    anchor_streams: RandomState | None = None
    """The random state after the anchor."""
    behind: int = 0
    """The number of batches since the anchor."""
    over: bool = False
    """Whether the next epoch follows, however far this one had come."""
    requests: Sequence[tuple[int, Any]] = ()
    """The number and indices of each batch since the anchor. Only the first `behind` count."""
    generators: bytes | None = None
    """The states of the private generators of a dataset that has no state of its own."""

    def between_epochs(self) -> "MapCursor":
        """Return what a persistent worker takes with it into the next epoch."""
        if self.state is None and self.anchor is not None:
            return self._replace(over=True)
        return MapCursor(
            streams=self.streams,
            state=self.state,
            problem=self.problem,
            over=True,
            generators=self.generators,
        )

    def for_another_rank(self, key: SeedKey | None) -> "MapCursor":
        """Return this without what its worker drew, for a rank that has that `key`."""
        return self._replace(streams=None, anchor_streams=None, generators=None, key=key)

    def encode(self) -> dict[str, Any]:
        stored = _encode_shared(self)
        stored["generators"] = encode_state(self.generators)
        requests = self.requests[: self.behind]
        stored["replay"]["orders"] = [[number, to_plain(indices)] for number, indices in requests]
        return stored

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> "MapCursor":
        replay = stored.get("replay")
        requests = [] if replay is None else replay["orders"]
        return cls(
            **_decode_shared(stored),
            requests=[(int(number), from_plain(indices)) for number, indices in requests],
            generators=decode_state(stored.get("generators")),
        )


class StreamCursor(NamedTuple):
    """The cursor of an iterable dataset. It always has an anchor, since that way can be checked.

    `MapCursor` describes the fields that both have.
    """

    streams: RandomState | None = None
    state: UserState | None = None
    problem: str | None = None
    key: SeedKey | None = None
    anchor: UserState | None = None
    """None stands for the start of the epoch."""
    anchor_streams: RandomState | None = None
    """For a dataset without state, this is the random state before the last batch."""
    behind: int = 0
    over: bool = False
    asked: int = _NOT_BEGUN
    """The number of batches asked for in this epoch."""
    ended: bool = False
    origin: RandomState | None = None
    """The random state at `iter(dataset)`."""
    origin_state: bytes | None = None
    """The dataset's own state at that moment."""
    digests: Digests | None = None
    """None if the way back can't be checked."""
    is_foreign: bool = False
    """Whether another rank saved it, so that its states and digests may be of other data."""

    @property
    def is_midway(self) -> bool:
        """Whether this is a place inside an epoch."""
        return self.asked != _NOT_BEGUN and not self.over

    def between_epochs(self) -> "StreamCursor":
        """Return what a persistent worker takes with it into the next epoch."""
        if self.state is None and ((self.anchor and self.anchor.dataset) or self.origin_state):
            return self._replace(over=True)
        return StreamCursor(
            streams=self.streams,
            state=self.state and UserState(dataset=self.state.dataset),
            problem=self.problem,
            over=True,
            is_foreign=self.is_foreign,
        )

    def for_another_rank(self, key: SeedKey | None) -> "StreamCursor":
        """Return this without what its worker drew, for a rank that has that `key`."""
        return self._replace(
            streams=None,
            anchor_streams=None,
            origin=None,
            key=key,
            is_foreign=True,
        )

    def encode(self) -> dict[str, Any]:
        stored = _encode_shared(self)
        stored["asked"] = self.asked
        stored["ended"] = self.ended
        stored["origin"] = encode_streams(self.origin)
        stored["foreign"] = self.is_foreign
        stored["replay"]["origin"] = encode_state(self.origin_state)
        stored["replay"]["digests"] = self.digests and list(self.digests)
        return stored

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> "StreamCursor":
        cursor = cls(
            **_decode_shared(stored),
            asked=int(stored["asked"]),
            ended=bool(stored["ended"]),
            origin=decode_streams(stored["origin"]),
            is_foreign=bool(stored.get("foreign")),
        )
        replay = stored.get("replay")
        if replay is None:  # Version 1 always went back to the start of the epoch.
            return cursor._replace(behind=max(cursor.asked, 0))
        return cursor._replace(
            origin_state=decode_state(replay["origin"]),
            digests=replay["digests"] and Digests(*replay["digests"]),
        )


Cursor = MapCursor | StreamCursor


def cursor_class(*, iterable: bool) -> type[Cursor]:
    return StreamCursor if iterable else MapCursor


def batches_asked(cursor: Cursor | None) -> int:
    """Return how many batches one must make to get to this place. Only a stream needs any."""
    return max(cursor.asked, 0) if isinstance(cursor, StreamCursor) else 0


def _encode_shared(cursor: Cursor) -> dict[str, Any]:
    """Return the stored form of what both kinds have. It has the keys of both, the rest blank."""
    return {
        "streams": encode_streams(cursor.streams),
        **_encode_user_state(cursor.state),
        "asked": _NOT_BEGUN,
        "ended": False,
        "origin": None,
        "generators": None,
        "foreign": False,
        "replay": {
            "key": cursor.key and list(cursor.key),
            "anchor": _encode_user_state(cursor.anchor),
            "streams": encode_streams(cursor.anchor_streams),
            "behind": cursor.behind,
            "orders": [],
            "over": cursor.over,
            "origin": None,
            "digests": None,
        },
    }


def _decode_shared(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that both kinds have, by name."""
    fields: dict[str, Any] = {
        "streams": decode_streams(stored["streams"]),
        "state": _decode_user_state(stored),
    }
    replay = stored.get("replay")
    if replay is not None:
        fields["key"] = replay["key"] and tuple(replay["key"])
        fields["anchor"] = _decode_user_state(replay["anchor"])
        fields["anchor_streams"] = decode_streams(replay["streams"])
        fields["behind"] = int(replay["behind"])
        fields["over"] = bool(replay["over"])
    return fields


def _encode_user_state(state: UserState | None) -> dict[str, Any]:
    state = state or UserState()
    return {"dataset": encode_state(state.dataset), "iterator": encode_state(state.iterator)}


def _decode_user_state(stored: dict[str, Any]) -> UserState | None:
    state = UserState(
        dataset=decode_state(stored["dataset"]),
        iterator=decode_state(stored["iterator"]),
    )
    return state if any(state) else None
