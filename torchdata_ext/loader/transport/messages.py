"""What the training process and its workers say to each other."""

import enum
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchdata_ext.loader.cursors import Cursor, SeedKey
from torchdata_ext.loader.random_state import RandomState


@dataclass
class LoadedStates:
    """What we have loaded into one copy of a stream, which may apply it again at each `iter()`."""

    untouched: bytes | None = None
    """Its pickled state before its first epoch and any load. Loading this undoes the others."""
    may_be_spent: bool = False
    """Whether it was given its state from an epoch's end, which it may take to mean "stay there".
    """
    echo: bytes | None = None
    """Its state one batch after a load in mid-epoch.

    A later epoch that begins so has applied that load again.
    """


class EpochCall(NamedTuple):
    """The training process's call of `dataset.set_epoch`, which a worker repeats on its copy."""

    epoch: int
    streams: RandomState
    """The global random state at the call.

    A permutation that it draws must be the same in every copy.
    """


class EpochStart(NamedTuple):
    """This begins an epoch, from the top or from a cursor."""

    epoch: int
    key: SeedKey | None = None
    cursor: Cursor | None = None
    told: EpochCall | None = None
    """The user's call, if they named this epoch. A dataset with `set_epoch` must hear of it."""
    replacing: bool = False
    """Whether the worker takes over from another, and so must fail rather than give other data."""
    exact: bool = True
    """Whether to refuse a cursor from which the epoch can't go on exactly."""
    missed_epochs: tuple[EpochCall, ...] = ()
    """For a new worker: the user's calls since the pool took its copy of the dataset."""


@dataclass(slots=True)
class BatchRequest:
    """This asks for one batch."""

    number: int
    indices: Any
    skipped: tuple[int, ...] = ()  # Positions in `indices` to leave out.
    careful: bool = False  # Try the samples one by one first, to find the one that kills.
    stand_in: bool = False  # Out of turn, so it must leave the worker's state as it was.


def count_of(indices: Any) -> int:
    """Return the number of a batch's indices, or 1 if they don't say.

    torch never asks, so they may refuse.
    """
    try:
        return len(indices)
    except Exception:
        return 1


class Ready(NamedTuple):
    """A worker's reply to an `EpochStart`."""

    recoverable: bool
    """Whether another worker could take over from this one."""


class Notice(NamedTuple):
    """A warning from a worker.

    Every worker may send it in every epoch, and the user hears of each `kind` once.
    """

    kind: str
    text: str


class BatchReply(NamedTuple):
    """A worker's reply to a `BatchRequest`, as it travels.

    The training process makes a `BatchResult` of it.
    """

    number: int
    status: int
    payload: bytes | None
    """The pickled batch or error, or None if that is the last of the arrays in `places`."""
    samples: int
    nbytes: int
    seconds: float
    began: float
    traffic: tuple[int, ...]
    faults: tuple["Fault", ...]
    places: list[tuple[int, int, int]]
    created: list[tuple[int, int]]
    dropped: list[int]
    changes: dict[int, Any] | None
    """The fields of the worker's `Cursor` that differ from those of its last reply, by position."""
    retiring: bool
    notices: tuple[Notice, ...]


Message = EpochStart | BatchRequest | Ready | BatchReply

# A number stands for each class, since looking that up by name costs more than a small batch does.
_KINDS: tuple[Any, ...] = BatchRequest, BatchReply, EpochStart, Ready
_TAGS = {kind: tag for tag, kind in enumerate(_KINDS)}


def pack(message: EpochStart | Ready | BatchReply, returned: Sequence[int] = ()) -> bytes:
    """Return a message's bytes, with the numbers of any slabs that go back to the worker."""
    return pickle.dumps((_TAGS[type(message)], tuple(message), returned), 5)


def pack_request(request: BatchRequest, indices: bytes, returned: Sequence[int]) -> bytes:
    """Do the same for a request.

    Its indices are pickled apart, so that their errors are its own.
    """
    fields = request.number, indices, request.skipped, request.careful, request.stand_in
    return pickle.dumps((_TAGS[BatchRequest], fields, returned), 5)


def unpack(data: bytes | bytearray) -> tuple[Message, Sequence[int]]:
    tag, fields, returned = pickle.loads(data)
    return _KINDS[tag](*fields), returned


class Status(enum.IntEnum):
    """How a request ended."""

    BATCH = 0
    ERROR = 1
    EXHAUSTED = 2  # This worker's iterable dataset has ended.
    EMPTY = 3  # Every sample was skipped.


# Each batch asks for these several times, and finding an enum's member costs as much as a call.
BATCH, ERROR, EXHAUSTED, EMPTY = Status


class Fault(NamedTuple):
    """An exception in a user's code, as text."""

    position: int
    phase: int
    source: str | None
    type_name: str
    error: str
    stack: str
    detail: str | None
    action: str  # "raised", "retried" or "skipped"


@dataclass(slots=True)
class BatchResult:
    """The result of a `BatchRequest`, from a worker or from the training process itself."""

    status: Status
    value: Any = None  # The batch or the exception, possibly still encoded.
    samples: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    began: float = 0.0  # By perf_counter, which all processes share.
    traffic: tuple[int, ...] = ()  # The counts of `Traffic`, if there was any.
    faults: tuple[Fault, ...] = ()
    cursor: Cursor | None = None
    retiring: bool = False  # The worker is over its memory limit and has stopped.
    report: Any = None  # The `FailureReport` of an exception, which the training process adds.
    notices: tuple[Notice, ...] = ()
