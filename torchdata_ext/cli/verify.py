"""`verify`: read every sample in workers that may crash, and list the bad ones."""

import argparse
import functools
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchdata_ext.audio.recording import Damaged
from torchdata_ext.cli.targets import field_names, sort_paths, speech_sources
from torchdata_ext.core.display import printable, progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.warning import warn
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.convert.casting import has_tensor_form
from torchdata_ext.hdf5.dataset import ConcatHDF5Dataset, first_field
from torchdata_ext.hdf5.scan.opening import dataset_names, open_dataset, open_file, reading
from torchdata_ext.loader.parallel_map import parallel_map
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.sources import build_index
from torchdata_ext.speech.manifests.text import Rejects
from torchdata_ext.speech.request import margin
from torchdata_ext.speech.selection import dropped_rows

# The most that one task reads: of HDF5, and of speech.
_TASK_BYTES, _TASK_ROWS = 32 << 20, 1 << 16
_UTTERANCES = 32
_TIMEOUT = 600  # Seconds.


class Problem(NamedTuple):
    """A problem is one line of the result: a place in a file, and what is wrong there."""

    file: str
    place: str
    reason: str


class VerifyTask(NamedTuple):
    """A task is some rows to read: of an HDF5 dataset, or with no `path` of the speech corpus."""

    rows: range
    path: str = ""
    name: str = ""
    whole: bool = False
    chunk: int = 1
    """The rows that are decoded together, and so fail together."""


@dataclass
class _Verification:
    """This is what there is to read, and what has been found wrong so far."""

    tasks: list[VerifyTask] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """The HDF5 datasets that have no tensor form."""


def _list_tasks(path: str) -> _Verification:
    """Open an HDF5 file, and divide the rows of all its datasets into tasks."""
    found = _Verification()
    try:
        file = open_file(path, None)
        with reading(path, "/"):
            names = dataset_names(file)
    except (DataError, OSError) as error:
        return _Verification(problems=[Problem(path, "the file", str(error))])
    for name in names:
        try:
            stored = open_dataset(file, name, path)
            with reading(path, name):
                shape = stored.shape
                if shape is None or not has_tensor_form(stored.dtype):
                    found.unread.append(f"{path}:{name}")
                    continue
            is_scalar = not shape
            rows = range(1 if is_scalar else shape[0])
            if not rows:
                continue
            reader = first_field(_dataset(path, name, is_scalar))
        except (DataError, OSError) as error:
            found.problems.append(Problem(path, repr(name), str(error)))
            continue
        layout = reader.layouts[0]
        chunk = layout.band_rows if layout.filters else 1
        most_rows = min(_TASK_BYTES / max(reader.sample_bytes, 1), _TASK_ROWS)
        step = chunk * math.ceil(most_rows / chunk)
        for first in rows[::step]:
            found.tasks.append(VerifyTask(rows[first : first + step], path, name, is_scalar, chunk))
    return found


@functools.lru_cache(1)
def _dataset(path: str, name: str, whole: bool) -> ConcatHDF5Dataset:
    return ConcatHDF5Dataset(path, Column(name, whole=whole, decode=False), index_cache=False)


def _problem(corpus: Corpus | None, task: VerifyTask, reason: str) -> Problem:
    """Return a problem at the place of a task that can't be split any further."""
    first, last = task.rows[0], task.rows[-1]
    if not task.path and corpus is not None:
        path, unit, number = corpus.place(first)
        return Problem(path, f"{unit} {number}", reason)
    if task.whole:
        return Problem(task.path, repr(task.name), reason)
    rows = f"row {first}" if first == last else f"rows {first} to {last}"
    return Problem(task.path, f"{task.name!r}, {rows}", reason)


def _halves(task: VerifyTask) -> list[VerifyTask]:
    """Split a task in two.

    The list is empty if it is one sample, or one chunk, whose rows fail together.
    """
    middle = len(task.rows) // task.chunk // 2 * task.chunk or task.chunk
    if middle >= len(task.rows):
        return []
    return [task._replace(rows=task.rows[:middle]), task._replace(rows=task.rows[middle:])]


def _utterance(corpus: Corpus, row: int) -> list[Problem]:
    problems = _audio(corpus, row) if corpus.has(row) else []
    for arrays in corpus.array_fields.values():
        try:
            if arrays.has(row):
                arrays.read(row)
        except (Damaged, OSError) as error:
            path, unit, number = arrays.place(row)
            problems.append(Problem(path, f"{unit} {number}", str(error)))
    return problems


def _audio(corpus: Corpus, row: int) -> list[Problem]:
    """Decode an utterance, and compare its length with the duration that a sampler plans with."""
    request = corpus.request(row)
    seconds = len(request.read()) / request.rate
    if corpus.segment(row) is not None:  # Its bounds give both.
        return []
    stated, witness = corpus.index.times["duration"].item(row) / corpus.speed(row), "manifest"
    if math.isnan(stated):
        stated, witness = corpus.seconds(row), "header"
    if abs(seconds - stated) <= margin(stated):
        return []
    path, unit, number = corpus.place(row)
    reason = f"it lasts {seconds:,.2f} s, but its {witness} gives {stated:,.2f} s"
    return [Problem(path, f"{unit} {number}", reason)]


def _check(corpus: Corpus | None, task: VerifyTask) -> list[Problem]:
    """Read a task's rows. If that fails, read each half, and so on down to the bad ones."""
    try:
        if task.path:
            _dataset(task.path, task.name, task.whole)[task.rows.start : task.rows.stop]
        elif corpus is not None:
            corpus.begin_batch(task.rows)
            return [problem for row in task.rows for problem in _utterance(corpus, row)]
    except (Damaged, DataError, OSError, MemoryError) as error:
        halves = _halves(task)
        if halves:
            return [problem for half in halves for problem in _check(corpus, half)]
        return [_problem(corpus, task, str(error) or type(error).__name__)]
    return []


def _safely(
    function: Callable[[Any], Any], items: Iterable[Any], workers: int, crashed: list[Any]
) -> Iterator[Any]:
    """Map a function over items in workers.

    An item that kills one has no result, and its report goes to `crashed`.
    """
    options: dict[str, Any] = {"on_error": "skip", "max_skipped": sys.maxsize, "timeout": _TIMEOUT}
    with parallel_map(
        function, items, num_workers=workers, stall_warning=None, **options
    ) as results:
        yield from results
        crashed += [report for report in results.failures if report.action == "skipped"]


def _cause(report: Any) -> str:
    return f"The worker {report.event}. {report.cause}"


def _open_hdf5(paths: list[str], workers: int, found: _Verification) -> None:
    crashed: list[Any] = []
    results = _safely(_list_tasks, paths, workers, crashed)
    for of_file in progress(results, "Opening", "file", len(paths)):
        found.tasks += of_file.tasks
        found.problems += of_file.problems
        found.unread += of_file.unread
    found.problems += [Problem(report.index, "the file", _cause(report)) for report in crashed]


def _open_speech(
    paths: list[str], arguments: argparse.Namespace, found: _Verification, *, is_all: bool
) -> Corpus:
    """Index a corpus, noting its bad lines. `is_all` says that no HDF5 file was given too."""
    rejects = Rejects(tolerant=True)
    roles = Roles(dict(arguments.column), (), (), field_names(arguments.array_field))
    index = build_index(speech_sources(paths, arguments), roles, rejects)
    if is_all and len(rejects.found) == 1 and not len(index):
        raise DataError(*rejects.found)  # Most likely the wrong path.
    found.problems += [Problem(*reject) for reject in rejects.found.values()]
    try:
        dropped_rows(index, arguments.missing_text)
    except DataError as error:
        found.problems.append(Problem(paths[0], "its texts", str(error)))
    for note in index.notes.values():
        warn(note)
    rows = range(len(index))
    found.tasks += [VerifyTask(rows[first : first + _UTTERANCES]) for first in rows[::_UTTERANCES]]
    return Corpus(index, arguments.raw_sample_rate)


def _read_all(corpus: Corpus | None, tasks: list[VerifyTask], workers: int) -> list[Problem]:
    """Run the tasks. One that kills its worker is tried again in halves, in the next round."""
    problems: list[Problem] = []
    check = functools.partial(_check, corpus)
    while tasks:
        crashed: list[Any] = []
        results = _safely(check, tasks, workers, crashed)
        for of_task in progress(results, "Reading", "piece", len(tasks)):
            problems += of_task
        tasks = []
        for report in crashed:
            halves = _halves(report.index)
            tasks += halves
            if not halves:
                problems.append(_problem(corpus, report.index, _cause(report)))
    return problems


def _print_text(samples: int, found: _Verification) -> None:
    for problem in found.problems:
        print(printable(f"{problem.file}, {problem.place}: {problem.reason}").replace("\n", " "))
    text = f"Checked {samples:,} rows and utterances. Problems: {len(found.problems) or 'none'}."
    if found.unread:
        text += f" {len(found.unread):,} datasets have no tensor form, and were not read."
    print(text)


def run(arguments: argparse.Namespace) -> int:
    """Print each problem. The exit code is 1 if there is any."""
    # These say that a sample was skipped, which we list ourselves, or give advice for a training
    # loop.
    warnings.simplefilter("ignore", RuntimeWarning)
    hdf5, speech = sort_paths(arguments.paths)
    found, corpus = _Verification(), None
    if hdf5:
        _open_hdf5(hdf5, arguments.workers, found)
    if speech:
        corpus = _open_speech(speech, arguments, found, is_all=not hdf5)
    found.problems += _read_all(corpus, found.tasks, arguments.workers)
    samples = sum(len(task.rows) for task in found.tasks)
    if arguments.json:
        problems = [one._asdict() for one in found.problems]
        print(json.dumps({"samples": samples, "problems": problems, "unread": found.unread}))
    else:
        _print_text(samples, found)
    return 1 if found.problems else 0
