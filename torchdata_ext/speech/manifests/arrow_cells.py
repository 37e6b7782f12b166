"""Where the bytes of an Arrow column's cells lie: in a mapped file, or else in a copy of them.

A buffer's address tells its offset in the file that is mapped there. So only a column's offsets are
read, and never its audio or its numbers.
"""

import bisect
import contextlib
import io
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import AudioContainer, ContainerFile
from torchdata_ext.speech.manifests.array_cells import ArrayCell, ArrayLayout
from torchdata_ext.speech.manifests.records import AudioMember, member, stem
from torchdata_ext.speech.manifests.text import bad_line
from torchdata_ext.storage.local import Stamp

_COPIED = -1


class FileMapping(NamedTuple):
    """A file is mapped as a whole at this address."""

    address: int
    stamp: Stamp


class TableBytes(NamedTuple):
    """This says where a table's buffers may lie, and gives a file for copies of the others."""

    label: str
    mappings: list[FileMapping]
    """In the order of their addresses."""
    open_copy: Callable[[], IO[bytes]]


class _PlacedColumn:
    """This collects a span of bytes for each wanted row of a column, and then names them."""

    def __init__(self, table: TableBytes) -> None:
        self._table, self._stack = table, contextlib.ExitStack()
        self._copy: IO[bytes] | None = None
        self._parts = [np.empty((3, 0), np.int64)]
        self._containers: dict[int, AudioContainer] = {}

    def _wanted(self, chunks: Iterable[Any], rows: Array) -> Iterator[tuple[Any, Array]]:
        """Yield each chunk that has some of these sorted rows, with their positions in it."""
        first = 0
        with self._stack:
            for chunk in chunks:
                start, stop = rows.searchsorted([first, first + len(chunk)])
                if stop > start:
                    yield getattr(chunk, "storage", chunk), rows[start:stop] - first
                first += len(chunk)
        self._finish()

    def _add(self, buffer: Any, starts: Array, stops: Array) -> None:
        number = _COPIED if buffer is None else self._mapping_with(buffer)
        if number != _COPIED:
            shift = buffer.address - self._table.mappings[number].address
            starts, stops = starts + shift, stops + shift
        elif (stops > starts).any():
            starts, stops = self._copied(memoryview(buffer), starts, stops)
        self._parts.append(np.stack([np.full(len(starts), number), starts, stops]))

    def _mapping_with(self, buffer: Any) -> int:
        mappings = self._table.mappings
        number = bisect.bisect_right(mappings, buffer.address, key=operator.itemgetter(0)) - 1
        if number >= 0:
            address, stamp = mappings[number]
            if buffer.address + buffer.size <= address + stamp.size:
                return number
        return _COPIED

    def _copied(self, data: memoryview, starts: Array, stops: Array) -> tuple[Array, Array]:
        if self._copy is None:
            self._copy = self._stack.enter_context(self._table.open_copy())
        sizes = stops - starts
        ends = self._copy.tell() + sizes.cumsum()
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            self._copy.write(data[start:stop])
        return ends - sizes, ends

    def _finish(self) -> None:
        """Make a container of the spans in each file. An empty span is in none."""
        self._files, starts, stops = np.concatenate(self._parts, axis=1)
        self._parts.clear()
        self._entries = np.zeros(len(starts), np.int64)
        filled = np.flatnonzero(stops > starts)
        filled = filled[self._files[filled].argsort(kind="stable")]
        numbers, firsts = np.unique(self._files[filled], return_index=True)
        for number, own in zip(numbers.tolist(), np.split(filled, firsts[1:]), strict=False):
            if number == _COPIED:
                assert self._copy is not None
                file = ContainerFile(Stamp.of(self._copy.name), original=self._table.label)
            else:
                file = ContainerFile(self._table.mappings[number].stamp)
            self._containers[number] = AudioContainer(file, starts[own], stops[own])
            self._entries[own] = np.arange(1, len(own) + 1)

    def _member(self, position: int, name: str | None, row: int) -> AudioMember | None:
        entry = self._entries.item(position)
        if not entry:
            return None
        container = self._containers[self._files.item(position)]
        return member(name or f"{stem(container.path)}-{row + 1}", container, entry)


def _is_valid(chunk: Any) -> Array:
    return chunk.is_valid().to_numpy(zero_copy_only=False)


class AudioColumn(_PlacedColumn):
    """This finds the audio files in these sorted `rows` of a column of bytes or of structs."""

    def __init__(self, table: TableBytes, chunks: Iterable[Any], rows: Array) -> None:
        import pyarrow

        super().__init__(table)
        self._rows, self._names = rows, list[str | None]()
        for chunk, positions in self._wanted(chunks, rows):
            parts = members_of(chunk)
            paths = parts["path"].to_pylist() if "path" in parts else [None] * len(chunk)
            data = parts.get("bytes", chunk)
            if data.type not in (pyarrow.binary(), pyarrow.large_binary()):
                data = data.cast(pyarrow.large_binary())
            width = np.int64 if pyarrow.types.is_large_binary(data.type) else np.int32
            _, edges, buffer = data.buffers()
            offsets = np.frombuffer(edges, width, data.offset + len(data) + 1)[data.offset :]
            starts = offsets[positions].astype(np.int64)
            has_bytes = _is_valid(data)[positions]
            stops = np.where(has_bytes, offsets[positions + 1], starts)
            # The path of an empty file is only its name, which another file may have too.
            for empty in positions[has_bytes & (stops == starts)].tolist():
                paths[empty] = None
            self._names += map(paths.__getitem__, positions.tolist())
            self._add(buffer, starts, stops)

    def cell(self, position: int) -> str | None:
        """Return the member that holds a row's audio, or else its path, if it has one."""
        name = self._names[position]
        return self._member(position, name, self._rows.item(position)) or name


class ListColumn(_PlacedColumn):
    """This finds the arrays in these sorted `rows` of a column of lists of numbers."""

    def __init__(self, table: TableBytes, chunks: Iterable[Any], rows: Array, kind: Any) -> None:
        super().__init__(table)
        self._tensor_shape = _tensor_shape(table.label, kind)
        self._rows, self._dtype = rows, np.dtype(np.int8)
        self._irregular: dict[int, Any] = {}
        """The values of the rows that are empty, ragged or have nulls, by position."""
        shapes, done = [], 0
        for chunk, positions in self._wanted(chunks, rows):
            numbers, starts, stops, shape, is_array = _descend(chunk, positions)
            for odd in np.flatnonzero(~is_array).tolist():
                self._irregular[done + odd] = chunk[positions.item(odd)].as_py()
            self._dtype = numbers.slice(0, 0).to_numpy(zero_copy_only=False).dtype
            stops = np.where(is_array, stops, starts)
            spans = (np.stack([starts, stops]) + numbers.offset) * self._dtype.itemsize
            self._add(numbers.buffers()[1], *spans)
            shapes.append(shape)
            done += len(positions)
        self._shapes = np.concatenate(shapes or [np.empty((0, 1))])

    def has_only_arrays(self) -> bool:
        """Return whether every row is an array, or else empty or null."""
        return not any(self._irregular.values())

    def cell(self, position: int) -> Any:
        found = self._member(position, None, self._rows.item(position))
        if found is None:
            return self._irregular[position]
        shape = self._tensor_shape or self._shapes[position].tolist()
        return ArrayCell(found, ArrayLayout("list", self._dtype.str, shape), shape[0])


def _tensor_shape(label: str, kind: Any) -> list[int]:
    """Return the shape of Arrow's own type of tensor, which is stored flat, or else none."""
    if getattr(kind, "extension_name", "") != "arrow.fixed_shape_tensor":
        return []
    if kind.permutation and kind.permutation != sorted(kind.permutation):
        raise DataError(f"{label} has tensors with permuted axes. Store them in C's order.")
    return list(kind.shape)


def _descend(chunk: Any, positions: Array) -> tuple[Any, Array, Array, Array, Array]:
    """Return nested lists' numbers, and some rows' starts and stops among those, and their shapes.

    The last result says which of the rows are arrays: not empty, not ragged, and without nulls.
    """
    starts, stops = positions, positions + 1
    is_array, lengths = np.ones(len(positions), bool), list[Array]()
    level = chunk
    while True:
        if level.null_count:
            nulls = np.append(0, np.cumsum(~_is_valid(level)))
            is_array &= nulls[starts] == nulls[stops]
        is_array &= stops > starts
        if not is_list(level.type):
            return level, starts, stops, np.stack(lengths, axis=1), is_array
        if hasattr(level.type, "list_size"):
            offsets = (np.arange(len(level) + 1) + level.offset) * level.type.list_size
        else:
            offsets = level.offsets.to_numpy().astype(np.int64)
        sizes = np.append(np.diff(offsets), 0)
        changes = np.append(0, np.cumsum(sizes[1:] != sizes[:-1]))
        is_array &= changes[starts] == changes[np.maximum(stops - 1, starts)]
        lengths.append(sizes[starts])
        starts, stops, level = offsets[starts], offsets[stops], level.values


def members_of(chunk: Any) -> dict[str, Any]:
    """Return a struct's members, which are null where it is, or none for another type."""
    import pyarrow

    if not pyarrow.types.is_struct(chunk.type):
        return {}
    return {field.name: part for field, part in zip(chunk.type, chunk.flatten(), strict=True)}


def is_binary(kind: Any) -> bool:
    from pyarrow import types

    is_view = str(kind) == "binary_view"  # Older releases have no test for it.
    return bool(types.is_binary(kind) or types.is_large_binary(kind) or is_view)


def is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_list_of_numbers(kind: Any) -> bool:
    from pyarrow import types

    inner = kind = getattr(kind, "storage_type", kind)
    while is_list(inner):
        inner = inner.value_type
    return is_list(kind) and bool(types.is_integer(inner) or types.is_floating(inner))


def _samples_in(cell: Any) -> Array:
    values = cell.values
    if is_list(values.type):
        return np.stack([_samples_in(channel) for channel in values])
    return values.to_numpy(zero_copy_only=False)


def _as_wav(samples: Array, rate: int) -> bytes:
    """Return Hugging Face's decoded audio, `[time]` or `[channels, time]`, as a wav file."""
    import soundfile

    audio = samples.T
    if audio.dtype.kind != "f" and audio.size:
        raise ValueError("its samples are no floats, so their scale is unknown")
    whole = np.clip(np.nan_to_num(audio) * 32768, -32768, 32767).astype(np.int16)
    file = io.BytesIO()
    if np.array_equal(whole / 32768, audio):
        soundfile.write(file, whole, rate, "PCM_16", format="WAV")
    else:
        soundfile.write(file, audio, rate, "FLOAT", format="WAV")
    return file.getvalue()


def as_files(label: str, structs: Iterable[Any]) -> Iterator[Any]:
    """Turn structs of `array` and `sampling_rate` into ones of `bytes` and `path`, row by row."""
    import pyarrow

    kind = pyarrow.struct({"bytes": pyarrow.large_binary(), "path": pyarrow.string()})
    row = 0
    for chunk in structs:
        parts = members_of(chunk)
        for position in range(len(chunk)):
            row += 1
            file = {name: parts[name][position].as_py() for name in {"bytes", "path"} & set(parts)}
            samples, rate = parts["array"][position], parts["sampling_rate"][position].as_py()
            try:
                if not file.get("bytes") and samples.is_valid:
                    file["bytes"] = _as_wav(_samples_in(samples), rate)
            except (ValueError, TypeError, RuntimeError, AttributeError) as error:
                problem = f"its audio is no array that we can read ({error})"
                remedy = "Store floats from -1 to 1, as [time] or [channels, time], and their rate."
                raise bad_line(label, f"row {row}", problem, remedy) from None
            yield pyarrow.array([file], kind)
