"""The utterances of a corpus, in packed arrays: Python objects would be copied into every worker."""

import errno
import json
import os
import re
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.core.files import Stamp
from torchdata_ext.core.memory import Array
from torchdata_ext.speech.seqbin import read_offsets

LOOSE = -1
_ENTRY = re.compile(r"(.*\.seqbin)_([0-9]{1,18})", re.DOTALL | re.IGNORECASE)


class Row(NamedTuple):
    """One utterance as a manifest gives it."""

    line: int
    path: str
    duration: float | None = None
    offset: float | None = None
    text: str | None = None
    fields: tuple[Any, ...] = ()


class Strings:
    def __init__(self) -> None:
        self._bytes = bytearray()
        self._ends = array("q", [0])

    def append(self, text: str) -> None:
        self._bytes += text.encode(errors="surrogatepass")
        self._ends.append(len(self._bytes))

    def __getitem__(self, row: int) -> str:
        return self._bytes[self._ends[row] : self._ends[row + 1]].decode(errors="surrogatepass")


class Container(NamedTuple):
    stamp: Stamp
    offsets: Array


class Index:
    def __init__(self, field_names: Sequence[str]) -> None:
        self.field_names = tuple(field_names)
        self.containers: list[Container] = []
        self.container = array("i")  # Or LOOSE.
        self.entry = array("i")  # In its container, counted from 1.
        self.durations = array("d")  # NaN where unknown.
        self.offsets = array("d")  # NaN for the whole recording.
        self.paths, self.texts, self.fields = Strings(), Strings(), Strings()
        self.has_text = False
        self._numbers: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.entry)

    def _container(self, path: str) -> int:
        if path not in self._numbers:
            stamp = Stamp.of(path)
            self.containers.append(Container(stamp, read_offsets(stamp)))
            self._numbers[path] = len(self.containers) - 1
        return self._numbers[path]

    def _append(self, row: Row, container: int, entry: int, path: str) -> None:
        self.container.append(container)
        self.entry.append(entry)
        self.durations.append(np.nan if row.duration is None else row.duration)
        self.offsets.append(np.nan if row.offset is None else row.offset)
        self.paths.append(path)
        self.texts.append(row.text or "")
        self.has_text |= row.text is not None
        if self.field_names:
            self.fields.append(json.dumps(row.fields))

    def add_seqbin(self, path: str) -> None:
        number = self._container(path)
        for entry in range(1, len(self.containers[number].offsets)):
            self._append(Row(0, ""), number, entry, "")

    def add_file(self, path: str) -> None:
        self._append(Row(0, path), LOOSE, 0, path)

    def add_rows(self, rows: Iterable[Row], manifest: str, folders: Sequence[str]) -> None:
        """A relative path is looked for in each of `folders`."""
        for row in rows:
            match = _ENTRY.fullmatch(row.path)
            name = match[1] if match else row.path
            found = next((path for folder in folders if os.path.isfile(path := os.path.join(folder, name))), None)
            if found is None:
                where = "" if os.path.isabs(name) else f" in {' or '.join(folders)}; set root= to its folder"
                raise FileNotFoundError(errno.ENOENT, f"{manifest}, line {row.line}: no such file{where}", name)
            if match is None:
                self._append(row, LOOSE, 0, found)
                continue
            number, entry = self._container(found), int(match[2])
            count = len(self.containers[number].offsets) - 1
            if not 1 <= entry <= count:
                raise DataError(
                    f"{manifest}, line {row.line}: {found} has no utterance {entry}. It has {count:,}, counted from 1."
                )
            self._append(row, number, entry, "")
