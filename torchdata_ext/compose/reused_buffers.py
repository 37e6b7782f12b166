"""Keeping a batch's samples apart when a dataset writes each of them into the same buffer.

By the time a second sample shows that a buffer is reused, the first is lost. So we copy the first
few samples of each class of dataset as they are made, and from then on only the parts that samples
were seen to share. The copies are delivered only once a shared part has been seen to change: most
sharing is of constants, which we leave as they are.
"""

import copy
import itertools
from collections import Counter, UserDict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext.compat.tensor_memory import all_bytes
from torchdata_ext.compose.fetch import is_ordinary
from torchdata_ext.core.errors import UnsafeDataset
from torchdata_ext.system.memory import address_of

Path = tuple[Hashable, ...]
"""The keys and positions that lead to a part of a sample."""

_MAPPINGS = (dict, UserDict)
_PROBED = 4  # Samples of each class of dataset.
_LARGEST_PROBED = 64 << 20  # Bytes. A collate function may be handed a huge array only to crop it.
_MOST_FIELDS = 64  # A longer list or dict is one value, such as a sequence of tokens.
_MAX_DEPTH = 6  # Which also ends the walk through a sample that contains itself.
_LONGEST = 4096  # Items. A longer list or dict is taken for a table that samples refer to.
# Bytes. We compare only some values of a larger array, and copy it only on evidence or in a probe.
_LARGE = 1 << 16
_PROBED_VALUES, _WATCHED_VALUES = 1 << 16, 256


def _is_mapping(node: Any) -> bool:
    return issubclass(type(node), _MAPPINGS)


def _plain_items(mapping: Any) -> Any:
    """Return what a mapping holds, without running a subclass's code, which may be lazy."""
    return dict.items(mapping if isinstance(mapping, dict) else mapping.data)


def _fields(node: Any, path: Path) -> Iterable[tuple[Hashable, Any]]:
    """Return the keys and values of a container that we can rebuild exactly."""
    kind = type(node)
    if kind is list or kind is tuple or (kind.__base__ is tuple and hasattr(kind, "_make")):
        items, count = enumerate(node), len(node)
    elif kind is not torch.Tensor and _is_mapping(node):
        items = _plain_items(node)
        count = len(items)
    else:
        return ()
    return items if count <= _MOST_FIELDS and len(path) < _MAX_DEPTH else ()


def _shared_paths(column: Sequence[Any], path: Path, found: dict[Path, int]) -> None:
    """Note each part that some of these samples share, with the number of its repeats."""
    first = column[0]
    kind = type(first)
    if kind is torch.Tensor:
        # Each sample may have its own view of the buffer.
        distinct = len(set(map(kind.data_ptr, column)))
    elif kind is np.ndarray or _memory_of(first):
        distinct = len(set(map(id, column)))
    else:
        distinct = len(column)
    if distinct < len(column):
        found[path] = len(column) - distinct
    for key, value in _fields(first, path):
        if isinstance(value, (torch.Tensor, np.ndarray, dict, list, tuple, UserDict)):
            _shared_paths([sample[key] for sample in column], (*path, key), found)


def _memory_of(node: Any) -> int | None:
    """Return a key for a part's memory, or None unless it can be overwritten and copied."""
    kind = type(node)
    if kind is list or _is_mapping(node):
        return id(node) if len(node) <= _LONGEST else None
    if kind is np.ndarray:
        is_plain = node.flags.writeable and node.size and not node.dtype.hasobject
        return address_of(node) if is_plain else None
    if is_ordinary(node) and node.numel() and not vars(node):
        return node.data_ptr()
    return None


def _parts(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield a sample and each of its parts, except for huge arrays."""
    if not (type(node) is np.ndarray or is_ordinary(node)) or node.nbytes <= _LARGEST_PROBED:
        yield path, node
    for key, value in _fields(node, path):
        yield from _parts(value, (*path, key))


def _with_copies(node: Any, copies: dict[Path, Any], path: Path = ()) -> Any:
    node = copies.get(path, node)
    fields = {key: _with_copies(value, copies, (*path, key)) for key, value in _fields(node, path)}
    if not fields:
        return node
    if not _is_mapping(node):
        return getattr(type(node), "_make", type(node))(fields.values())
    mapping = copy.copy(node)
    for key, value in fields.items():
        mapping[key] = value
    return mapping


def _is_large(part: Any) -> bool:
    return type(part) in (np.ndarray, torch.Tensor) and part.nbytes > _LARGE


def _contents(part: Any, values: int) -> Any:
    """Return what changes when a part is overwritten.

    For an array that is bytes, so that NaN equals itself.
    """
    kind = type(part)
    if kind is torch.Tensor:
        if part.nbytes > _LARGE:
            part = part.take(torch.arange(0, part.numel(), part.numel() // values + 1))
        return all_bytes(part)
    if kind is np.ndarray:
        if part.nbytes > _LARGE:
            part = part.flat[:: part.size // values + 1]
        return part.tobytes()
    if kind is list:
        return list(map(id, part))
    return [(key, id(value)) for key, value in _plain_items(part)]


class _SavedPart(NamedTuple):
    """A part of a sample, with its copy and its `_contents` from when it was made."""

    part: Any
    copy: Any
    """For a large array that seems to be a constant, the part itself."""
    values: int
    """How many of a large array's values are compared."""
    contents: Any

    def has_changed(self) -> bool:
        return _contents(self.part, self.values) != self.contents


class _BatchCopier:
    """This copies parts of a batch's samples as they come, and notes which are overwritten."""

    def __init__(self, watched: set[Path], overwritten: set[Path]) -> None:
        self.watched, self.overwritten = list(watched), set(overwritten)
        self.shared: set[Path] = set()
        self.uncopied: set[Path] = set()
        self._by_memory: dict[tuple[Path, Hashable], _SavedPart] = {}
        self._latest: dict[Path, _SavedPart] = {}

    def probe(self, sample: Any) -> dict[Path, Any]:
        """Return a copy of each part of a sample."""
        copies = {path: self._copy(part, path, probing=True) for path, part in _parts(sample)}
        return copies | self.watch(sample, skipped=copies)

    def watch(self, sample: Any, skipped: Container[Path] = ()) -> dict[Path, Any]:
        """Return a copy of each part of a sample that others have shared."""
        copies = {}
        for path in self.watched:
            part = sample
            try:
                for key in path:
                    part = part[key]
            except (LookupError, TypeError):  # The samples are unlike.
                continue
            if path not in skipped:
                copies[path] = self._copy(part, path, probing=False)
        return copies

    def _copy(self, part: Any, path: Path, *, probing: bool) -> Any:
        earlier = self._latest.get(path)
        if earlier is None or earlier.part is not part:
            memory = _memory_of(part)
            if memory is None:
                return part
            earlier = self._by_memory.get((path, memory))
        if earlier is not None:
            if path not in self.shared:
                self.shared.add(path)
                self.watched = list({*self.watched, path})
            if path in self.overwritten or earlier.has_changed():
                self.overwritten.add(path)
                if earlier.copy is earlier.part:
                    self.uncopied.add(path)
            elif earlier.part is part:
                if not probing and earlier.values > _WATCHED_VALUES:  # The probe found it constant.
                    contents = _contents(part, _WATCHED_VALUES)
                    self._latest[path] = earlier._replace(values=_WATCHED_VALUES, contents=contents)
                return earlier.copy
        if _is_large(part) and not probing and path not in self.overwritten:
            kept = part
        else:
            kept = part.clone() if type(part) is torch.Tensor else copy.copy(part)
        values = _PROBED_VALUES if probing else _WATCHED_VALUES
        made = _SavedPart(part, kept, values, _contents(part, values))
        self._latest[path] = self._by_memory[path, _memory_of(part)] = made
        return made.copy


class BufferWatch:
    """This gathers the batches of one copy of a dataset.

    `classes` is the number of classes of dataset that its samples come from.
    """

    def __init__(self, classes: int = 1) -> None:
        self._classes, self._probed = classes, set[Hashable]()
        self._watched: set[Path] = set()
        self._overwritten: set[Path] = set()
        self._missed: set[Path] = set()  # Parts that a batch shared while we weren't copying them.

    @property
    def is_copying(self) -> bool:
        """Whether the next batch must go through `gather`.

        Otherwise it is enough to `check` it afterwards.
        """
        return bool(self._watched) or len(self._probed) < self._classes

    def gather(
        self,
        samples: Iterable[Any],
        indices: Sequence[Any] = (),
        class_of: Callable[[Any], type] | None = None,
    ) -> list[Any]:
        """Return the samples, each as it was when it was made.

        `class_of` gives the class that holds an index.
        """
        is_probing = len(self._probed) < (self._classes if class_of else 1)
        if not (is_probing or self._watched):
            return self.check(list(samples), indices)
        copier = _BatchCopier(self._watched, self._overwritten)
        counts = Counter[Hashable]()
        classes: Iterable[type | None] = itertools.repeat(None)
        if class_of and is_probing and self._classes > 1:
            classes = map(class_of, indices)
        originals, copies = [], []
        for sample, kind in zip(samples, classes, strict=False):
            originals.append(sample)
            if is_probing and kind not in self._probed and counts[kind] < _PROBED:
                counts[kind] += 1
                copies.append(copier.probe(sample))
            else:
                copies.append(copier.watch(sample))
        self._probed.update(kind for kind, count in counts.items() if count > 1)
        self._watched = copier.shared | copier.overwritten
        self._overwritten = copier.overwritten
        lost = self._overwritten & (self._missed | copier.uncopied)
        if lost:
            part = "".join(f"[{key!r}]" for key in min(lost, key=len))
            raise UnsafeDataset(
                f"The dataset has begun to write sample{part} into one buffer for every sample, "
                "so a batch may have had equal rows. Return a copy of that buffer."
            )
        if self._overwritten:
            originals = list(map(_with_copies, originals, copies))
        if is_probing:
            self._note_sharing(originals, indices)
        return self.check(originals, indices)

    def check(self, samples: list[Any], indices: Sequence[Any] = ()) -> list[Any]:
        """Return the samples, after a look at whether the last two share a part.

        Every batch pays for this.
        """
        self._note_sharing(samples[-2:], indices[-2:])
        return samples

    def _note_sharing(self, samples: list[Any], indices: Sequence[Any]) -> None:
        """Have later batches copy what these samples share, unless a repeated index is why."""
        found: dict[Path, int] = {}
        try:
            if len(samples) > 1:
                _shared_paths(samples, (), found)
            repeats = len(indices) - len(set(indices)) if found else 0
        # The samples are unlike, or hold tensors without storage.
        except (LookupError, TypeError, RuntimeError):
            repeats = 0
        if found:
            new = {path for path, count in found.items() if count > repeats} - self._watched
            self._watched |= new
            self._missed |= new
