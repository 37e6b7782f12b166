"""The stored form of a loader's state. docs/formats.md describes it."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from torchdata_ext.loader.engine import WorkerPositions
from torchdata_ext.loader.order.feed import FeedPosition
from torchdata_ext.loader.order.samplers import SamplerSnapshot
from torchdata_ext.loader.scheduler import SkipCounts, SubstituteBatch
from torchdata_ext.loader.transport.messages import Digests, Snapshot, UserState
from torchdata_ext.loader.user_state import (
    decode_bytes,
    decode_streams,
    encode_bytes,
    encode_streams,
    from_plain,
    is_storable,
    to_plain,
)

_FORMAT = "torchdata_ext.loader"
_VERSION = 3
_EVERY_RANK = "every rank"


@dataclass
class LoaderState:
    """Where a loader stands. Each version of the stored form only adds to the contents, so one decoder reads all."""

    fit: dict[str, Any]  # What must be the same in the loader that resumes.
    epoch: int  # The one under way, or else the next.
    seed: int | None
    rank: int
    ranks: int
    now: SamplerSnapshot
    dataset: bytes | None = None  # The training process's copy, when workers have their own.
    base_seed: int | None = None  # None if the next epoch starts new workers.
    position: WorkerPositions = field(default_factory=lambda: WorkerPositions([]))
    feed_position: FeedPosition | None = None  # None between epochs.
    is_unplaced: bool = False  # Whether torch's own iterator was in mid-epoch, at a place that it doesn't tell.

    def encode(self, process: int | None) -> dict[str, Any]:
        """Return the stored form, under the number of the process that saves it, or None if it serves every rank.

        torch.distributed.checkpoint loads only the keys that a fresh loader's state has, at any depth, and keeps one
        rank's value of each. It doesn't look inside a tuple, so the contents are one value under one key.
        """
        return {"format": _FORMAT, "version": _VERSION, _key_of(process): (self._contents(),)}

    def _contents(self) -> dict[str, Any]:
        return {
            "fit": dict(self.fit),
            "epoch": self.epoch,
            "seed": self.seed,
            "rank": self.rank,
            "ranks": self.ranks,
            "now": _encode_samplers(self.now),
            "dataset": _encode_user(self.dataset),
            "base_seed": self.base_seed,
            "workers": [snapshot and _encode_snapshot(snapshot) for snapshot in self.position.snapshots],
            "turn": self.position.turn,
            "skipping": _encode_skip_counts(self.position.skip_counts),
            "position": self.feed_position and _encode_feed(self.feed_position.storable()),
            "unplaced": self.is_unplaced,
        }

    @classmethod
    def decode(cls, data: Any, process: int) -> "LoaderState":
        """Return this process's state, or else the one that there is."""
        if not isinstance(data, dict) or data.get("format") != _FORMAT:
            raise ValueError("This is not the state of a torchdata_ext DataLoader. Pass what state_dict() gave.")
        if data.get("version") not in range(1, _VERSION + 1):
            raise ValueError(f"This state has format version {data.get('version')!r}. Upgrade torchdata_ext.")
        try:
            if data["version"] >= 3:
                data = _contents_for(process, data)
            return cls(
                dict(data["fit"]),
                int(data["epoch"]),
                data["seed"],
                int(data["rank"]),
                int(data["ranks"]),
                _decode_samplers(data["now"]),
                _decode_user(data["dataset"]),
                data["base_seed"],
                WorkerPositions(
                    [snapshot and _decode_snapshot(snapshot) for snapshot in data["workers"]],
                    int(data["turn"]),
                    _decode_skip_counts(data.get("skipping")),
                ),
                data["position"] and _decode_feed(data["position"]),
                bool(data.get("unplaced")),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"This DataLoader state is damaged: {error!r}") from error


def _key_of(process: int | None) -> str:
    return _EVERY_RANK if process is None else f"rank {process}"


def _contents_for(process: int, data: dict[str, Any]) -> dict[str, Any]:
    """Several ranks' states may have been merged into one dict."""
    keys = [key for key in data if key == _EVERY_RANK or str(key).startswith("rank ")]
    (contents,) = data[_key_of(process) if _key_of(process) in data else min(keys)]
    return contents


def _encode_user(pickled: bytes | None) -> Any:
    # The wrapper tells a state of None from no state.
    return None if pickled is None else {"state": to_plain(pickle.loads(pickled))}


def _decode_user(data: Any) -> bytes | None:
    return None if data is None else pickle.dumps(from_plain(data["state"]))


def _encode_samplers(snapshot: SamplerSnapshot) -> dict[str, Any]:
    return {
        "samplers": list(map(_encode_user, snapshot.samplers)),
        "iterators": list(map(_encode_user, snapshot.iterators)),
        "streams": snapshot.streams and encode_streams(snapshot.streams),
        "generators": list(map(encode_bytes, snapshot.generators)),
    }


def _decode_samplers(data: dict[str, Any]) -> SamplerSnapshot:
    return SamplerSnapshot(
        tuple(map(_decode_user, data["samplers"])),
        tuple(map(_decode_user, data["iterators"])),
        data["streams"] and decode_streams(data["streams"]),
        tuple(map(decode_bytes, data["generators"])),
    )


def _encode_state(state: UserState | None) -> dict[str, Any]:
    return {name: _encode_user(part) for name, part in (state or UserState())._asdict().items()}


def _decode_state(data: dict[str, Any]) -> UserState | None:
    state = UserState(_decode_user(data["dataset"]), _decode_user(data["iterator"]))
    return state if any(state) else None


def _encode_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    return {
        "streams": snapshot.streams and encode_streams(snapshot.streams),
        **_encode_state(snapshot.state),
        "asked": snapshot.asked,
        "ended": snapshot.ended,
        "origin": snapshot.origin and encode_streams(snapshot.origin),
        "generators": _encode_user(snapshot.generators),
        "foreign": snapshot.is_foreign,
        "replay": {
            "key": snapshot.key and list(snapshot.key),
            "anchor": _encode_state(snapshot.anchor),
            "streams": snapshot.anchor_streams and encode_streams(snapshot.anchor_streams),
            "behind": snapshot.behind,
            "orders": [[number, to_plain(indices)] for number, indices in snapshot.requests[: snapshot.behind]],
            "over": snapshot.over,
            "origin": _encode_user(snapshot.origin_state),
            "digests": snapshot.digests and list(snapshot.digests),
        },
    }


def _decode_snapshot(data: dict[str, Any]) -> Snapshot:
    snapshot = Snapshot(
        data["streams"] and decode_streams(data["streams"]),
        _decode_state(data),
        asked=int(data["asked"]),
        ended=bool(data["ended"]),
        origin=data["origin"] and decode_streams(data["origin"]),
        generators=_decode_user(data.get("generators")),
        is_foreign=bool(data.get("foreign")),
    )
    if (replay := data.get("replay")) is None:
        return snapshot._replace(behind=max(snapshot.asked, 0))
    return snapshot._replace(
        key=replay["key"] and tuple(replay["key"]),
        anchor=_decode_state(replay["anchor"]),
        anchor_streams=replay["streams"] and decode_streams(replay["streams"]),
        behind=int(replay["behind"]),
        requests=[(int(number), from_plain(indices)) for number, indices in replay["orders"]],
        over=bool(replay["over"]),
        origin_state=_decode_user(replay["origin"]),
        digests=replay["digests"] and Digests(*replay["digests"]),
    )


def _encode_skip_counts(skip_counts: SkipCounts) -> dict[str, Any]:
    substitute = (
        skip_counts.substitute if skip_counts.substitute and is_storable(skip_counts.substitute.indices) else None
    )
    stored = substitute and [to_plain(substitute.indices), substitute.size, list(substitute.left_out)]
    return {"seen": skip_counts.seen, "skipped": skip_counts.skipped, "donor": stored}


def _decode_skip_counts(data: dict[str, Any] | None) -> SkipCounts:
    if data is None:
        return SkipCounts()
    substitute = data["donor"] and SubstituteBatch(
        from_plain(data["donor"][0]), int(data["donor"][1]), tuple(data["donor"][2])
    )
    return SkipCounts(int(data["seen"]), int(data["skipped"]), substitute)


def _encode_feed(position: FeedPosition) -> dict[str, Any]:
    return {
        "origin": _encode_samplers(position.origin),
        "epochs": list(position.epochs),
        "fresh": position.fresh,
        "cursor": position.cursor,
        "moment": position.snapshot and _encode_samplers(position.snapshot),
        "moment_at": position.snapshot_at,
        "pulled": position.pulled,
        "ended": position.ended,
        "pending": [[number, to_plain(indices)] for number, indices in position.pending.items()],
        "check": position.check and list(position.check),
        "own_generator": position.own_generator,
    }


def _decode_feed(data: dict[str, Any]) -> FeedPosition:
    return FeedPosition(
        _decode_samplers(data["origin"]),
        list(data["epochs"]),
        bool(data["fresh"]),
        int(data["cursor"]),
        data["moment"] and _decode_samplers(data["moment"]),
        int(data.get("moment_at", data["cursor"])),
        int(data["pulled"]),
        bool(data["ended"]),
        {int(number): from_plain(indices) for number, indices in data["pending"]},
        data["check"] and (int(data["check"][0]), int(data["check"][1])),
        own_generator=bool(data.get("own_generator")),
    )
