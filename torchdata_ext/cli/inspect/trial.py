"""Running a line before it is printed, and changing it until it works."""

import dataclasses
import os
import posixpath
import warnings
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.cli.inspect.arrays import Candidate, split_named
from torchdata_ext.cli.inspect.line import FileArrays, SuggestedCall
from torchdata_ext.compose.columns import LazyColumn
from torchdata_ext.core.display import counted, size
from torchdata_ext.core.errors import Mismatch
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.dataset import ConcatHDF5Dataset, first_field
from torchdata_ext.hdf5.scan.opening import open_file, reading
from torchdata_ext.storage import paths

_ERRORS = (ValueError, TypeError, OSError, MemoryError)
_MAX_SAMPLE = 1 << 30
_MAX_FAILURES = 20  # Of main keys, before giving up.
_FEW_FILES = 8
_CHECKED_VALUES = 1 << 20
_REMEDIES: list[dict[str, Any]] = [{}, {"ragged": True}, {"dtype": "float64"}]


class TrialResult(NamedTuple):
    """This is what came of running a line: a dataset and its warnings, or else an error."""

    dataset: ConcatHDF5Dataset | None
    error: str = ""
    warned: tuple[str, ...] = ()
    is_mismatch: bool = False
    """Whether the files mean different things, which an option could only hide."""


def run_line(line: SuggestedCall, files: Any, *, reads: bool = True) -> TrialResult:
    """Run the very text that would be printed, and read the first and last samples."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The advice on chunks covers this one.
        warnings.filterwarnings("ignore", category=RuntimeWarning)
        try:
            # Whatever comes from the file or the command line is in the text only as its repr.
            names = {"ConcatHDF5Dataset": ConcatHDF5Dataset, "Column": Column}
            dataset = eval(line.python(files), names)
            if not reads:
                return TrialResult(dataset)
            columns = map(dataset.column, range(len(line.keys)))
            nbytes = sum(one.size // len(one) * one.dtype.itemsize for one in columns)
            if nbytes > _MAX_SAMPLE:
                return TrialResult(None, f"a sample would take {size(nbytes)}")
            for index in {0, len(dataset) - 1}:
                dataset[index]
        except _ERRORS as error:
            text = str(error) or type(error).__name__
            return TrialResult(None, text, is_mismatch=isinstance(error, Mismatch))
    return TrialResult(dataset, warned=tuple(dict.fromkeys(str(one.message) for one in caught)))


def working_line(
    contents: FileArrays, files: list[str], given: Any
) -> tuple[SuggestedCall, Any, TrialResult]:
    """Return the best line that works, the files that it names, and its outcome.

    It has no keys if none works.
    """
    for _ in range(_MAX_FAILURES):
        line = contents.line()
        if not line.keys:
            break
        main = line.keys[0]
        outcome = _mend(line, files[0] if len(files) > 1 else given)
        if outcome.dataset is None:
            main.unfit = _reason(outcome, files[0])
        elif len(files) == 1:
            return line, given, outcome
        else:
            return _for_all_files(contents, line, outcome, files, given)
    line = contents.line()
    return dataclasses.replace(line, keys=[]), given, TrialResult(None)


def _for_all_files(
    contents: FileArrays, first: SuggestedCall, of_first: TrialResult, files: list[str], given: Any
) -> tuple[SuggestedCall, Any, TrialResult]:
    """Widen the first file's line to all files, or else keep it and say what stands in the way."""
    keys = [dataclasses.replace(key, options=dict(key.options)) for key in first.keys]
    line = dataclasses.replace(
        first, keys=keys, left_out=list(first.left_out), notes=list(first.notes)
    )
    # Most keys that don't join show it in a few files, where finding them is cheap.
    few = [files[k * (len(files) - 1) // (_FEW_FILES - 1)] for k in range(_FEW_FILES)]
    stages = [few, given] if len(files) > _FEW_FILES else [given]
    for some in stages:
        outcome = _mend(line, some)
        if outcome.dataset is None:
            break
    if outcome.dataset is not None and contents.writer == "pandas":
        outcome = _with_like_columns(line, files, given)
    if outcome.dataset is None:
        first.notes.append(
            f"It has only the first file, since the others don't join it: {outcome.error}"
        )
        return first, files[0], of_first
    return line, given, outcome


def _with_like_columns(line: SuggestedCall, files: list[str], given: Any) -> TrialResult:
    """Leave out the keys whose columns are not the same in every file.

    pandas pickles what its tables hold.
    """

    def name_of(key: Candidate) -> tuple[str, str]:
        return key.name, repr(key.options.get("fields"))

    # A key's note lists its columns, so the reasons go by that.
    local = "codes that each file numbers in its own way"
    reasons = {key.note: local for key in line.keys if key.is_local}
    for path in files[1:]:
        with reading(path, "/"):
            theirs = {name_of(one): one.note for one in FileArrays(open_file(path, None)).found}
        for key in line.keys:
            note = theirs.get(name_of(key), "")
            if note != key.note:
                reason = f"it {key.note}, but in {path} it {note or 'has others'}"
                reasons.setdefault(key.note, reason)
    if line.keys[0].note in reasons:
        return TrialResult(None, f"{line.keys[0].name!r}: {reasons[line.keys[0].note]}.")
    line.left_out += [(key.name, reasons[key.note]) for key in line.keys if key.note in reasons]
    line.keys = [key for key in line.keys if key.note not in reasons]
    return run_line(line, given)


def training_files(files: list[str], given: Any) -> tuple[list[str], Any, list[str]]:
    """Keep only the files for training, if their names tell them from other splits.

    Return the files, how the line should name them, and any note.
    """
    shared = len(posixpath.dirname(os.path.commonprefix(files)))  # noqa: RUF071
    splits = [split_named(file[shared:]) for file in files]
    if "train" not in splits or not set(splits) - {"train", ""}:
        return files, given, []
    chosen = [file for file, split in zip(files, splits, strict=True) if split == "train"]
    others = [file for file in files if file not in chosen]
    note = (
        f"It takes the files for training, and leaves out {counted(len(others), 'other')}, such as "
        f"{others[0]}."
    )
    return chosen, chosen[0] if len(chosen) == 1 else chosen, [note]


def _mend(line: SuggestedCall, files: Any) -> TrialResult:
    """Run a line.

    If it fails, add the options that its keys need, and leave out those that fail even so.
    """
    outcome = run_line(line, files)
    if outcome.dataset is not None:
        return outcome
    if line.is_tiled:
        _fit_window(line, files)
    keys, line.keys = line.keys, []
    for key in keys:
        outcome = _mend_key(line, key, files)
        if outcome.dataset is not None:
            line.keys.append(key)
        elif not line.keys:
            return outcome
        else:
            line.left_out.append((key.name, _reason(outcome, files)))
    return run_line(line, files)


def _fit_window(line: SuggestedCall, files: Any) -> None:
    """Shrink the patches to what the smallest source holds."""
    # A key with channels can't be opened without its window, but has labels that can.
    key = min(line.keys, key=lambda key: len(key.axes))
    rows = dataclasses.replace(key, options=key.options | {"ragged": True})
    uncut = dataclasses.replace(line, keys=[rows], window=(), is_tiled=False)
    dataset = run_line(uncut, files, reads=False).dataset
    index = None if dataset is None else first_field(dataset).index
    if index is None:
        return
    row_shapes = [layout.row_shape for layout in index.used_layouts()]
    least = [int(index.rows[index.rows > 0].min()), *map(min, zip(*row_shapes, strict=False))]
    line.window = tuple(map(min, zip(line.window, least, strict=False)))


def _mend_key(line: SuggestedCall, key: Candidate, files: Any) -> TrialResult:
    """Try a key beside the main one: as it is, with shapes that vary, and with types that do."""
    outcomes = []
    for more in _REMEDIES if key.is_numbers else _REMEDIES[:-1]:
        changed = dataclasses.replace(key, options=key.options | more)
        outcomes.append(run_line(dataclasses.replace(line, keys=[*line.keys[:1], changed]), files))
        if outcomes[-1].is_mismatch:
            return outcomes[-1]
        dataset = outcomes[-1].dataset
        if dataset is not None and not ("dtype" in more and _may_be_rounded(dataset.column(-1))):
            key.options = changed.options
            return outcomes[-1]
    return outcomes[0]


def _may_be_rounded(column: LazyColumn) -> bool:
    """Return whether samples from all over a column have integers too large for float64."""
    count = min(len(column), max(2, _CHECKED_VALUES * len(column) // max(column.size, 1)))
    values = column[np.linspace(0, len(column) - 1, count).astype(np.int64)]
    return bool((abs(values) >= 2**53).any())


def _reason(outcome: TrialResult, files: Any) -> str:
    text = outcome.error
    if isinstance(files, str) and paths.is_file(files):
        text = text.replace(os.path.join(os.getcwd(), files), "this file")
    return text.removesuffix(" Leave it out with keys=.").rstrip(".")
