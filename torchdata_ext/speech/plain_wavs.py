"""Finding the samples of a whole batch at once, where every utterance is the commonest kind of wav file.

For such audio, the general path's Python takes as long as the conversion does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchdata_ext.audio import wav
from torchdata_ext.speech.containers import Container
from torchdata_ext.speech.manifests.index import Index
from torchdata_ext.speech.stated_lengths import wrong_length
from torchdata_ext.storage.fileset import FileSet
from torchdata_ext.storage.source import ByteSource


class Found(NamedTuple):
    """This holds each utterance's mono 16-bit samples, which only a kernel may read, and their rate."""

    samples: list[memoryview]
    rate: int
    check: Callable[[], None]
    """Raises `DataError` if one of their files has changed."""


class PlainWavs:
    """These are the utterances that are read whole from a local seqbin file or archive, if that is mapped.

    Args:
        file_of: The number in `files` of each of the index's places that is a container.
    """

    def __init__(self, index: Index, files: FileSet, file_of: dict[int, int]) -> None:
        self._index, self._files, self._file_of = index, files, file_of
        self._bytes = sum(stamp.size for stamp in files.stamps)

    def find(self, rows: Sequence[int], begin: Callable[[int], None]) -> Found | None:
        """Return None unless all the rows are plain and have one rate. `begin` is told each position in turn."""
        index, places, entries = self._index, self._index.place, self._index.entry
        opened: dict[int, tuple[Container, ByteSource]] = {}
        spans, rates = [], set()
        for position, row in enumerate(rows):
            begin(position)
            if (file := self._file_of.get(places[row])) is None:
                return None
            if file not in opened:
                container = index.places[places[row]]
                assert isinstance(container, Container)
                opened[file] = container, self._files.source(file)
            container, source = opened[file]
            start, size = container.extent(entries[row])
            rate = wav.rate_if_plain(source.read(start, min(wav.PLAIN_HEADER, size)), size)
            if rate is None or size % 2 or wrong_length(index, row, (size - wav.PLAIN_HEADER) / 2 / rate):
                return None
            spans.append((file, start + wav.PLAIN_HEADER, start + size))
            rates.add(rate)
        if len(rates) != 1 or (memory := self._files.in_memory(self._bytes, list(opened))) is None:
            return None
        samples = [memory[file][start:stop] for file, start, stop in spans]
        return Found(samples, rates.pop(), functools.partial(self._files.check, list(opened)))
