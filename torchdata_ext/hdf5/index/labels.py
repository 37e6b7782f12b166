"""The labels of the places along an axis, such as latitudes, times or genes, and how two sets of them differ."""

import contextlib
from typing import NamedTuple

import h5py
import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.index.codings import Categories, Packing, coding_of, has_characters
from torchdata_ext.hdf5.index.opening import read_whole, text_of
from torchdata_ext.hdf5.index.stored import Stored
from torchdata_ext.storage.store import digest


class Labels(NamedTuple):
    """Labels are numbers or strings, one for each place along an axis."""

    values: Array
    time_units: str = ""
    """The units of times, which are those of the decoded values if they can be decoded."""

    @classmethod
    def read(cls, file: h5py.File, name: str) -> "Labels":
        """Return the decoded values of a dataset with one axis, or the index of one of anndata's early tables."""
        node = file[name]
        values = read_whole(node)
        if values.dtype.names:
            values = values[values.dtype.names[0]]
        if has_characters(node):
            values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
        if values.dtype.kind not in "biuf":
            return cls(np.array(list(map(text_of, values.tolist())), object))
        coding = coding_of(file, name, Stored.of(node.id))
        if isinstance(coding, Categories):
            return cls(np.array([*coding.names, None], object)[values])
        if not isinstance(coding, Packing):
            return cls(values)
        if coding.rescales:
            values = values * float(coding.scale or 1) + float(coding.offset or 0)
        if coding.time is None:
            return cls(values)
        with contextlib.suppress(ValueError):
            seconds, units, zero = coding.time.clock()
            return cls(values.astype(np.float64) * seconds / units + zero, coding.time.decoded())
        return cls(values, f"{coding.time.unit} since {coding.time.since}")

    @property
    def is_text(self) -> bool:
        return self.values.dtype.hasobject

    @property
    def is_dates(self) -> bool:
        return " since " in self.time_units

    def digest(self) -> str:
        if self.is_text:
            return digest(ascii(self.values.tolist()))
        return digest(self.values.tobytes() + f"{self.values.dtype.str}{self.time_units}".encode(errors="replace"))

    def direction(self) -> int:
        """Return 1 for numbers that rise, -1 for numbers that fall, and 0 for all other labels."""
        if self.is_text or len(self.values) < 2:
            return 0
        steps = np.diff(self.values.astype(np.float64))
        return int((steps > 0).all()) - int((steps < 0).all())

    def shown(self, place: int) -> str:
        """Return one label for a message."""
        if place >= len(self.values):
            return "nothing"
        value = self.values[place]
        if self.time_units.endswith("standard calendar") and abs(value) < 1e15:
            return str(np.datetime64(round(float(value)), "s"))
        return repr(value) if self.is_text else f"{value!s} {self.time_units}".strip()

    def first_difference(self, other: "Labels") -> int | None:
        """Return the first place whose labels differ by more than rounding, or None if there is none."""
        count = min(len(self.values), len(other.values))
        ours, theirs = self.values[:count], other.values[:count]
        if self.time_units != other.time_units and self.time_units and other.time_units:
            same = np.zeros(count, bool)
        elif self.is_text or other.is_text:
            same = ours.astype(object) == theirs.astype(object)
        elif "f" in (ours.dtype.kind, theirs.dtype.kind):
            same = np.isclose(ours.astype(np.float64), theirs, 0, self._tolerance(), equal_nan=True)
        else:
            same = ours == theirs
        if not same.all():
            return int(same.argmin())
        return None if len(self.values) == len(other.values) else count

    def _tolerance(self) -> float:
        """Return a distance that covers the rounding of float32, and is far below that between two labels."""
        values = np.unique(self.values[np.isfinite(self.values)].astype(np.float64))
        rounding = 1.0 if self.is_dates else 1e-6 * np.abs(values).max(initial=0)
        return min(rounding, np.diff(values).min(initial=np.inf) / 10)
