"""The stored form of a loader's state. docs/formats.md describes it."""

from dataclasses import dataclass, field
from typing import Any

from torchdata_ext.loader.cursors import cursor_class
from torchdata_ext.loader.engine import WorkerPositions
from torchdata_ext.loader.order.feed import FeedPosition
from torchdata_ext.loader.order.samplers import SamplerSnapshot
from torchdata_ext.loader.scheduler import SkipCounts, SubstituteBatch
from torchdata_ext.loader.user_state import (
    decode_bytes,
    decode_state,
    decode_streams,
    encode_bytes,
    encode_state,
    encode_streams,
    from_plain,
    is_storable,
    to_plain,
)

_FORMAT = "torchdata_ext.loader"
_VERSION = 3
_EVERY_RANK = "every rank"


@dataclass(kw_only=True)
class LoaderState:
    """Where a loader stands.

    Each version of the stored form only adds to the contents, so one decoder reads all.
    """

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
    # Whether torch's own iterator was in mid-epoch, at a place that it doesn't tell.
    is_unplaced: bool = False

    def encode(self, process: int | None) -> dict[str, Any]:
        """Return the stored form, under the saving process's number, or None for every rank.

        torch.distributed.checkpoint loads only the keys that a fresh loader's state has, at any
        depth, and keeps one rank's value of each. It doesn't look inside a tuple, so the contents
        are one value under one key.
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
            "dataset": encode_state(self.dataset),
            "base_seed": self.base_seed,
            "workers": [cursor and cursor.encode() for cursor in self.position.cursors],
            "turn": self.position.turn,
            "skipping": _encode_skip_counts(self.position.skip_counts),
            "position": self.feed_position and _encode_feed(self.feed_position.storable()),
            "unplaced": self.is_unplaced,
        }

    @classmethod
    def decode(cls, data: Any, process: int) -> "LoaderState":
        """Return this process's state, or else the one that there is."""
        if not isinstance(data, dict) or data.get("format") != _FORMAT:
            raise ValueError(
                "This is not the state of a torchdata_ext DataLoader. Pass what state_dict() gave.",
            )
        if data.get("version") not in range(1, _VERSION + 1):
            raise ValueError(
                f"This state has format version {data.get('version')!r}. Upgrade torchdata_ext.",
            )
        try:
            if data["version"] >= 3:
                data = _contents_for(process, data)
            return cls._from_contents(data)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"This DataLoader state is damaged: {error!r}") from error

    @classmethod
    def _from_contents(cls, data: dict[str, Any]) -> "LoaderState":
        fit = dict(data["fit"])
        kind = cursor_class(iterable=fit.get("dataset kind") == "iterable")
        position = WorkerPositions(
            cursors=[stored and kind.decode(stored) for stored in data["workers"]],
            turn=int(data["turn"]),
            skip_counts=_decode_skip_counts(data.get("skipping")),
        )
        return cls(
            fit=fit,
            epoch=int(data["epoch"]),
            seed=data["seed"],
            rank=int(data["rank"]),
            ranks=int(data["ranks"]),
            now=_decode_samplers(data["now"]),
            dataset=decode_state(data["dataset"]),
            base_seed=data["base_seed"],
            position=position,
            feed_position=data["position"] and _decode_feed(data["position"]),
            is_unplaced=bool(data.get("unplaced")),
        )


def _key_of(process: int | None) -> str:
    return _EVERY_RANK if process is None else f"rank {process}"


def _contents_for(process: int, data: dict[str, Any]) -> dict[str, Any]:
    """Several ranks' states may have been merged into one dict."""
    keys = [key for key in data if key == _EVERY_RANK or str(key).startswith("rank ")]
    (contents,) = data[_key_of(process) if _key_of(process) in data else min(keys)]
    return contents


def _encode_samplers(snapshot: SamplerSnapshot) -> dict[str, Any]:
    return {
        "samplers": list(map(encode_state, snapshot.samplers)),
        "iterators": list(map(encode_state, snapshot.iterators)),
        "streams": encode_streams(snapshot.streams),
        "generators": list(map(encode_bytes, snapshot.generators)),
    }


def _decode_samplers(data: dict[str, Any]) -> SamplerSnapshot:
    return SamplerSnapshot(
        samplers=tuple(map(decode_state, data["samplers"])),
        iterators=tuple(map(decode_state, data["iterators"])),
        streams=decode_streams(data["streams"]),
        generators=tuple(map(decode_bytes, data["generators"])),
    )


def _encode_skip_counts(counts: SkipCounts) -> dict[str, Any]:
    substitute, stored = counts.substitute, None
    if substitute is not None and is_storable(substitute.indices):
        stored = [to_plain(substitute.indices), substitute.size, list(substitute.left_out)]
    return {"seen": counts.seen, "skipped": counts.skipped, "donor": stored}


def _decode_skip_counts(data: dict[str, Any] | None) -> SkipCounts:
    if data is None:
        return SkipCounts()
    substitute = None
    if data["donor"]:
        indices, size, left_out = data["donor"]
        substitute = SubstituteBatch(
            indices=from_plain(indices),
            size=int(size),
            left_out=tuple(left_out),
        )
    return SkipCounts(seen=int(data["seen"]), skipped=int(data["skipped"]), substitute=substitute)


def _encode_feed(position: FeedPosition) -> dict[str, Any]:
    return {
        "origin": _encode_samplers(position.origin),
        "epochs": list(position.epochs),
        "fresh": position.fresh,
        "cursor": position.undelivered,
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
        origin=_decode_samplers(data["origin"]),
        epochs=list(data["epochs"]),
        fresh=bool(data["fresh"]),
        undelivered=int(data["cursor"]),
        snapshot=data["moment"] and _decode_samplers(data["moment"]),
        snapshot_at=int(data.get("moment_at", data["cursor"])),
        pulled=int(data["pulled"]),
        ended=bool(data["ended"]),
        pending={int(number): from_plain(indices) for number, indices in data["pending"]},
        check=data["check"] and (int(data["check"][0]), int(data["check"][1])),
        own_generator=bool(data.get("own_generator")),
    )
