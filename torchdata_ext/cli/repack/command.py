"""The `repack` command: its arguments, its workers, and what it prints."""

import argparse
import errno
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from torchdata_ext.cli.repack.chunking import NewStorage, Shape
from torchdata_ext.cli.repack.elements import CannotCopy
from torchdata_ext.cli.repack.objects import FileCopy
from torchdata_ext.cli.repack.plan import FilePlan, ReadPattern, plan_file
from torchdata_ext.cli.staging import NO_ROOM, naming_a_full_disk, staged
from torchdata_ext.core.display import counted, printable, progress, size
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.summary import Summary
from torchdata_ext.core.warning import warn
from torchdata_ext.hdf5.dataset import SUFFIXES
from torchdata_ext.hdf5.scan.filters import filter_name
from torchdata_ext.hdf5.scan.opening import H5PY_ERRORS
from torchdata_ext.loader.dataloader import DataLoader
from torchdata_ext.storage import paths
from torchdata_ext.storage.remote.urls import is_url
from torchdata_ext.system.threads import usable_cores

_MB = 1_000_000
_REPORT_SECONDS = 0.1


def _numbers(text: str) -> Shape:
    if not re.fullmatch(r"-?[0-9]+(,-?[0-9]+)*", text):
        raise argparse.ArgumentTypeError("must be whole numbers with commas between, as in 1,2,3")
    return tuple(map(int, text.split(",")))


def _lengths(text: str) -> Shape:
    lengths = _numbers(text)
    if min(lengths) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return lengths


def _name_and_axes(text: str) -> tuple[str, Shape]:
    name, _, axes = text.rpartition("=")
    return name, _numbers(axes)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--window",
        type=_lengths,
        default=(),
        metavar="N,...",
        help="the window that will be read, such as 10 or 64,64,64; by default one row",
    )
    add(
        "--axis",
        type=_name_and_axes,
        action="append",
        default=[],
        metavar="[NAME=]N,...",
        help=(
            "the axis that counts samples, or the axes of the window, for all datasets or for "
            "those of a name or a pattern; by default the one that `inspect` finds"
        ),
    )
    add(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help="change only this dataset, group or pattern, and copy the rest as it is; repeatable",
    )


def run(arguments: argparse.Namespace) -> int:
    wanted = ReadPattern(arguments.window, arguments.axis, arguments.only)
    for _, axes in wanted.axes:
        if len(axes) > 1 and len(axes) != len(wanted.window):
            raise ValueError(f"--axis has {len(axes)} axes, so --window needs as many lengths.")
    names = _output_names(arguments.sources, arguments.output)
    is_file = "" in names.values()
    target = Path(arguments.output).resolve()
    _check_free(target)
    plans = [plan_file(path, wanted) for path in progress(names, "Looking", "file")]
    _check_matched(wanted, plans)
    outputs = {path: str(target / name) for path, name in names.items()}
    by_real_path = {os.path.realpath(path): output for path, output in outputs.items()}
    with naming_a_full_disk(arguments.output, "repacked"), staged(target, _check_free) as new:
        needed, free = sum(plan.room for plan in plans), shutil.disk_usage(new.parent).free
        if needed > free:
            problem = f"The copies need about {size(needed)}, and the disk has {size(free)} free"
            raise OSError(errno.ENOSPC, problem)
        copies = [
            FileCopy(plan, str(new / names[plan.source]), outputs[plan.source], by_real_path)
            for plan in plans
        ]
        _run_copies(plans, copies, arguments.workers)
    result = {
        "output": arguments.output,
        "files": list(outputs.values()),
        "source_bytes": sum(map(os.path.getsize, outputs)),
        "bytes": sum(map(os.path.getsize, outputs.values())),
        "changed": [
            {"file": plan.source, "name": name, "chunks": storage.chunks}
            for plan in plans
            for name, _, storage in plan.changed
        ],
    }
    print(json.dumps(result) if arguments.json else _report(result, plans, is_file))
    return 0


def _check_matched(wanted: ReadPattern, plans: list[FilePlan]) -> None:
    """Refuse an option that applies to no dataset of any file."""
    matched = set().union(*(plan.matched for plan in plans))
    asked = [(pattern, repr(pattern)) for pattern in wanted.only if pattern]
    for pattern, axes in wanted.axes:
        asked.append((pattern, repr(pattern) if pattern else f"with the axes {axes}"))
    for pattern, what in asked:
        if pattern not in matched:
            raise DataError(
                f"{plans[0].source} has no dataset {what}. `torchdata-ext inspect` lists them."
            )


def _output_names(sources: list[str], output: str) -> dict[str, str]:
    """Return each file's path inside the output, which is "" if the output is that file itself."""
    if any(map(is_url, sources)):
        raise ValueError("repack reads every byte, so it takes no URL. Download the files first.")
    found = paths.find_files(sources, lambda name: name.endswith(SUFFIXES), "HDF5 files")
    # A symbolic link gets a copy of its own, or the output would lack its name.
    places: dict[str, str] = {}
    for path in found:
        other = places.setdefault(os.path.normpath(path), path)
        if not os.path.samefile(path, other):
            raise ValueError(f"{other} and {path} would get one name. Give them without '..'.")
    files = list(places.values())
    suffix = os.path.splitext(output)[1].lower()
    is_file_name = suffix in SUFFIXES or (suffix and files[0].lower().endswith(suffix))
    if is_file_name and not os.path.isdir(output):
        if len(files) > 1:
            raise ValueError(
                f"The last argument is the output, and {counted(len(files), 'file')} need a new "
                f"folder, not {output}."
            )
        return {files[0]: ""}
    top = os.path.commonpath([os.path.dirname(place) for place in places])
    return {path: os.path.relpath(place, top) for place, path in places.items()}


def _check_free(target: Path) -> None:
    if os.path.lexists(target) and not (target.is_dir() and not os.listdir(target)):
        problem = "repack replaces nothing. Give a new file, or a new or empty folder, instead of"
        raise FileExistsError(errno.EEXIST, problem, str(target))


class _Copying(IterableDataset[int | str | Exception]):
    """Each worker writes its share of the files, and yields bytes done, warnings and any error."""

    def __init__(self, shares: list[list[tuple[str, FileCopy]]]) -> None:
        self._shares = shares

    def __iter__(self) -> Iterator[int | str | Exception]:
        worker = get_worker_info()
        assert worker is not None
        share = self._shares[worker.id]
        done, reported = 0, time.monotonic()
        while share:
            source, copy = share.pop()
            try:
                for nbytes in copy.run():
                    done += nbytes
                    if time.monotonic() > reported + _REPORT_SECONDS:
                        yield done
                        done, reported = 0, time.monotonic()
            except (*H5PY_ERRORS, CannotCopy, MemoryError) as error:
                # Raised here, it would reach the user with a traceback, and close the file.
                while True:
                    yield _explained(error, source, os.fsdecode(copy.place))
            if copy.broken_references:
                count = counted(copy.broken_references, "reference")
                yield f"{source} has {count} to what was deleted. The copy has null there."
            if copy.originals:
                # In full, since a long path would lose its file's name.
                others = ", ".join(map(repr, sorted(copy.originals)))
                yield f"The copy of {source} still reads {others}, which you must keep."
        yield done


def _explained(error: Exception, source: str, name: str) -> Exception:
    # HDF5 gives the system's error only as text.
    stated = re.search(r"errno = ([0-9]+)", str(error))
    code = int(stated[1]) if stated else getattr(error, "errno", None)
    if code in NO_ROOM:
        return OSError(code, os.strerror(code))
    if isinstance(error, DataError):
        return DataError(str(error))
    problem = f"{source}: {name!r} can't be copied, so nothing was repacked: {error}."
    if isinstance(error, CannotCopy):
        return DataError(f"{problem} HDF5's own h5repack may manage it.")
    return DataError(f"{problem} `torchdata-ext verify` finds what is damaged.")


def _run_copies(plans: list[FilePlan], copies: list[FileCopy], most_workers: int) -> None:
    total = sum(plan.work for plan in plans)
    # Workers divide the cores between them, so none should have far more than its share to do.
    balanced = round(total / max(1, *(plan.work for plan in plans)))
    count = max(1, min(most_workers, usable_cores(), balanced))
    shares: list[list[tuple[str, FileCopy]]] = [[] for _ in range(count)]
    loads = [0] * count
    for plan, copy in sorted(zip(plans, copies, strict=True), key=lambda pair: -pair[0].work):
        least = loads.index(min(loads))
        shares[least].append((plan.source, copy))
        loads[least] += plan.work + 1
    loader: DataLoader[Any] = DataLoader(
        _Copying(shares),
        batch_size=None,
        num_workers=count,
        in_order=False,
        stall_warning=None,
        persistent_workers=False,
    )
    try:
        for _ in progress(_megabytes(loader), "Repacking", "MB", total // _MB):
            pass
    finally:
        loader.close()


def _megabytes(reports: Iterable[int | str | Exception]) -> Iterator[int]:
    done = 0
    for report in reports:
        if isinstance(report, Exception):
            raise report
        if isinstance(report, str):
            warn(report)
        else:
            yield from range(done // _MB, (done + report) // _MB)
            done += report


def _storage_text(storage: NewStorage) -> str:
    if not storage.pipeline:
        return "uncompressed"
    names = " and ".join(filter_name(step.code) for step in storage.pipeline)
    return f"chunks {list(storage.chunks or ())}, {names}"


def _report(result: dict[str, Any], plans: list[FilePlan], is_file: bool) -> str:
    """Return a table of what changed, in which numbered names share the row of their first."""
    alike: dict[tuple[str, str], list[tuple[str, Shape]]] = {}
    for plan in plans:
        for name, chunks, storage in plan.changed:
            key = re.sub(r"[0-9]+", "0", name), _storage_text(storage)
            alike.setdefault(key, []).append((name, chunks))
    rows = []
    for (_, storage_text), members in alike.items():
        name, chunks = members[0]
        others = len({name for name, _ in members}) - 1
        if others:
            name += f" and {others:,} like it"
        rows.append((name, f"chunks {list(chunks)}", storage_text))
    what = plans[0].source if is_file else counted(len(plans), "file")
    sizes = f"{size(result['source_bytes'])} became {size(result['bytes'])}"
    title = f"Repacked {what} into {result['output']}: {sizes}."
    if not rows:
        return printable(f"{title}\nNo dataset needed other chunks for that way of reading.")
    return Summary(title, ("dataset", "before", "now"), rows).text()
