"""`verify`: read every sample in workers that may crash, and list the bad ones."""

import argparse
import functools
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torchdata_ext.audio.recording import Damaged
from torchdata_ext.cli.targets import sort_paths, speech_sources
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

_TASK_BYTES = 32 << 20
_UTTERANCES = 32
_TIMEOUT = 600


class Problem(NamedTuple):
    """A problem is one line of the result: a place in a file, and what is wrong there."""

    file: str
    place: str
    reason: str


class VerifyTask(NamedTuple):
    """A task is some rows for a worker to read: of one HDF5 dataset, or, with no `path`, of the
    speech corpus.
    """

    rows: range
    path: str = ""
    name: str = ""
    whole: bool = False
    chunk: int = 1


def _list_tasks(path: str) -> tuple[list[VerifyTask], list[Problem], list[str]]:
    """Return the tasks that read an HDF5 file, the problems found already, and the datasets with no
    tensor form.
    """
    tasks, problems, unread = list[VerifyTask](), list[Problem](), list[str]()
    try:
        file = open_file(path, None)
        with reading(path, "/"):
            names = dataset_names(file)
    except (DataError, OSError) as error:
        return [], [Problem(path, "the file", str(error))], []
    for name in names:
        try:
            stored = open_dataset(file, name, path)
            with reading(path, name):
                shape = stored.shape
                if shape is None or not has_tensor_form(stored.dtype):
                    unread.append(f"{path}:{name}")
                    continue
            if shape and not shape[0]:
                continue  # It has no rows to read.
            field = first_field(_dataset(path, name, not shape))
        except (DataError, OSError) as error:
            problems.append(Problem(path, repr(name), str(error)))
            continue
        length, layout = shape[0] if shape else 1, field.layouts[0]
        chunk = layout.band_rows if layout.filters else 1
        step = chunk * math.ceil(min(_TASK_BYTES / max(field.sample_bytes, 1), 1 << 16) / chunk)
        tasks += [
            VerifyTask(range(length)[k : k + step], path, name, not shape, chunk)
            for k in range(0, length, step)
        ]
    return tasks, problems, unread


@functools.lru_cache(1)
def _dataset(path: str, name: str, whole: bool) -> ConcatHDF5Dataset:
    return ConcatHDF5Dataset(path, Column(name, whole=whole, decode=False), index_cache=False)


def _place(corpus: Corpus | None, task: VerifyTask) -> tuple[str, str]:
    if not task.path and corpus is not None:
        path, unit, number = corpus.place(task.rows[0])
        return path, f"{unit} {number}"
    rows = (
        f"row {task.rows[0]}" if len(task.rows) == 1 else f"rows {task.rows[0]} to {task.rows[-1]}"
    )
    return task.path, repr(task.name) if task.whole else f"{task.name!r}, {rows}"


def _halves(task: VerifyTask) -> list[VerifyTask]:
    """Split a task in two.

    The list is empty if it is one sample, or one chunk, whose rows fail together.
    """
    middle = len(task.rows) // task.chunk // 2 * task.chunk or task.chunk
    if middle >= len(task.rows):
        return []
    return [task._replace(rows=task.rows[:middle]), task._replace(rows=task.rows[middle:])]


def _utterance(corpus: Corpus, row: int) -> list[Problem]:
    """Decode an utterance, and compare its length with the duration that a sampler would
    plan with.
    """
    request = corpus.request(row)
    seconds = len(request.read()) / request.rate
    if corpus.segment(row) is not None:  # Its bounds give both.
        return []
    stated, witness = corpus.index.times["duration"].item(row), "manifest"
    if math.isnan(stated):
        stated, witness = corpus.seconds(row), "header"
    if abs(seconds - stated) <= margin(stated):
        return []
    path, unit, number = corpus.place(row)
    return [
        Problem(
            path,
            f"{unit} {number}",
            f"it lasts {seconds:,.2f} s, but its {witness} gives {stated:,.2f} s",
        )
    ]


def _check(corpus: Corpus | None, task: VerifyTask) -> list[Problem]:
    try:
        if task.path:
            _dataset(task.path, task.name, task.whole)[task.rows.start : task.rows.stop]
        elif corpus is not None:
            corpus.begin_batch(task.rows)
            return [problem for row in task.rows for problem in _utterance(corpus, row)]
    except (Damaged, DataError, OSError, MemoryError) as error:
        if halves := _halves(task):
            return [problem for half in halves for problem in _check(corpus, half)]
        return [Problem(*_place(corpus, task), str(error) or type(error).__name__)]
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


def run(arguments: argparse.Namespace) -> int:
    # These say that a sample was skipped, which we list ourselves, or give advice for a training
    # loop.
    warnings.simplefilter("ignore", RuntimeWarning)
    hdf5, speech = sort_paths(arguments.paths)
    tasks, problems, unread, corpus = list[VerifyTask](), list[Problem](), list[str](), None
    crashed: list[Any] = []
    for found in (
        progress(
            _safely(_list_tasks, hdf5, arguments.workers, crashed), "Opening", "file", len(hdf5)
        )
        if hdf5
        else ()
    ):
        tasks, problems, unread = tasks + found[0], problems + found[1], unread + found[2]
    problems += [
        Problem(report.index, "the file", f"The worker {report.event}. {report.cause}")
        for report in crashed
    ]
    if speech:
        rejects = Rejects(tolerant=True)
        index = build_index(
            speech_sources(speech, arguments), Roles(dict(arguments.column), ()), rejects
        )
        if len(rejects.found) == 1 and not (len(index) or hdf5):
            raise DataError(*rejects.found)  # Most likely the wrong path.
        problems += [Problem(*reject) for reject in rejects.found.values()]
        try:
            dropped_rows(index, arguments.missing_text)
        except DataError as error:
            problems.append(Problem(speech[0], "its texts", str(error)))
        for note in index.notes.values():
            warn(note)
        corpus = Corpus(index, arguments.raw_sample_rate)
        tasks += [
            VerifyTask(range(len(index))[k : k + _UTTERANCES])
            for k in range(0, len(index), _UTTERANCES)
        ]
    samples = sum(len(task.rows) for task in tasks)
    while tasks:
        crashed, check = [], functools.partial(_check, corpus)
        for found in progress(
            _safely(check, tasks, arguments.workers, crashed), "Reading", "piece", len(tasks)
        ):
            problems += found
        tasks = [half for report in crashed for half in _halves(report.index)]
        for report in crashed:
            if not _halves(report.index):
                problems.append(
                    Problem(
                        *_place(corpus, report.index), f"The worker {report.event}. {report.cause}"
                    )
                )
    if arguments.json:
        print(
            json.dumps(
                {
                    "samples": samples,
                    "problems": [one._asdict() for one in problems],
                    "unread": unread,
                }
            )
        )
    else:
        for problem in problems:
            print(
                printable(f"{problem.file}, {problem.place}: {problem.reason}").replace("\n", " ")
            )
        left = (
            f" {len(unread):,} datasets have no tensor form, and were not read." if unread else ""
        )
        print(
            f"Checked {samples:,} rows and utterances. Problems: {len(problems) or 'none'}.{left}"
        )
    return 1 if problems else 0
