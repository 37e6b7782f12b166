"""`torchdata-ext run`: a script on our engine, with each loader's verdict at the end.

The script gets a new Python, exactly as if the user had typed `python script.py`. Its environment
makes that process, and every Python below it, run `startup/sitecustomize.py`. So the ranks that
Lightning or `mp.spawn` start are reached too.
"""

import argparse
import json
import multiprocessing.util
import os
import signal
import subprocess
import sys
from collections.abc import Sized
from typing import Any

from torch.utils.data import get_worker_info

from torchdata_ext.cli import startup
from torchdata_ext.core.display import counted, printable
from torchdata_ext.diagnostics.exceptions import describe_error
from torchdata_ext.loader.enabling import Iterate, LoaderPatch, LoaderRecord, ShadowLoader
from torchdata_ext.profiling.session import profile
from torchdata_ext.system.per_process import PerProcess
from torchdata_ext.system.ranks import rank_and_world_size

_OPTIONS_VARIABLE = "TORCHDATA_EXT_RUN"
_PROFILE_VARIABLE = "TORCHDATA_EXT_PROFILE"
_ENDS = 8  # Of a long list of loaders, this many are shown from each end.


def _count_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


_FLAGS: dict[str, dict[str, Any]] = {
    "num_workers": {
        "type": _count_or_auto,
        "metavar": "N",
        "help": "a number, or auto; by default each loader's own",
    },
    "concurrency": {"type": int, "metavar": "N", "help": "samples that each worker loads at once"},
    "on_error": {
        "choices": ("raise", "retry", "skip"),
        "help": "what follows a crash or a bad sample",
    },
    "seeding": {
        "choices": ("worker", "batch"),
        "help": "batch makes results independent of the workers",
    },
    "seed": {"type": int, "metavar": "N", "help": "for --seeding batch"},
    "device": {"help": "where batches arrive, such as cuda or auto"},
    "stall_warning": {
        "type": float,
        "metavar": "SECONDS",
        "help": "the wait before a warning shows the workers",
    },
    "timeout": {
        "type": float,
        "metavar": "SECONDS",
        "help": "the wait before a worker counts as hung",
    },
    "max_restarts": {
        "type": int,
        "metavar": "N",
        "help": "deaths and timeouts that an epoch may survive",
    },
    "max_skipped": {"type": int, "metavar": "N", "help": "samples that an epoch may skip"},
    "worker_memory_limit": {
        "type": int,
        "metavar": "BYTES",
        "help": "the growth at which a worker is replaced",
    },
    "prefetch_factor": {
        "type": int,
        "metavar": "N",
        "help": "batches that each worker loads ahead",
    },
    "persistent_workers": {
        "action": argparse.BooleanOptionalAction,
        "help": "keep workers between epochs",
    },
    "pin_memory": {
        "action": argparse.BooleanOptionalAction,
        "help": "deliver batches in pinned memory",
    },
    "multiprocessing_context": {
        "choices": ("fork", "forkserver", "spawn"),
        "help": "how workers start",
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.epilog = "The exit code is the script's."
    parser.allow_abbrev = False
    for name, details in _FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **details)
    parser.add_argument(
        "--profile", action="store_true", help="first name the slow lines of each loader's dataset"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a file, and its arguments"
    )
    parser.set_defaults(refuse=parser.error)


def launch(arguments: argparse.Namespace, *, replace_this_process: bool) -> int:
    """Run the script, and return its exit code unless it takes this process's place."""
    given = vars(arguments)
    options = {name: given[name] for name in _FLAGS if given[name] is not None}
    try:
        LoaderPatch(options)  # Only to check them.
    except ValueError as error:
        arguments.refuse(str(error))
    if not (arguments.module or arguments.script):
        arguments.refuse("give a script, or -m and a module")
    # argparse ends the module's arguments at a "--", and gives the rest to the script.
    target = ["-m", *arguments.module, *arguments.script] if arguments.module else arguments.script
    # As torchrun starts us.
    unbuffered = ["-u"] if getattr(sys.__stdout__, "write_through", False) else []
    command = [sys.executable, *unbuffered, *target]
    paths = os.pathsep.join(filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, _OPTIONS_VARIABLE: json.dumps(options)}
    environment[_PROFILE_VARIABLE] = "1" if arguments.profile else ""
    if replace_this_process and os.name == "posix":
        # So that signals and the exit status need no relay.
        os.execve(sys.executable, command, environment)
    with subprocess.Popen(command, env=environment) as script:
        # Ctrl-C reaches the script too, and it decides.
        before = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return script.wait()
        finally:
            signal.signal(signal.SIGINT, before)


def _new_patch() -> LoaderPatch:
    patch = LoaderPatch(json.loads(os.environ.get(_OPTIONS_VARIABLE, "{}")))
    rank, ranks = rank_and_world_size()  # By the end, the process group may be gone.
    who = f"torchdata-ext, rank {rank}" if ranks > 1 else "torchdata-ext"
    # Unlike atexit, this also runs at the end of a process that multiprocessing has forked.
    multiprocessing.util.Finalize(None, _print_verdicts, (who, patch.records), exitpriority=0)
    return patch


_own_patch = PerProcess(_new_patch, keep_inherited=True)
"""The patch that runs this process's loaders. A forked rank gets its own, and its own verdicts."""


_profiled: set[object] = set()


def iterate(loader: Any, otherwise: Iterate) -> Any:
    """Return `iter(loader)` for the script, after printing the loader's profile if it is wanted."""
    if os.environ.get(_PROFILE_VARIABLE):
        _profile_once(loader)
    return _own_patch.get().iterate(loader, otherwise)


def _profile_once(loader: Any) -> None:
    if isinstance(loader, ShadowLoader) or get_worker_info() or rank_and_world_size()[0]:
        return
    dataset = loader.dataset
    # A script may build the same loader for each epoch.
    likeness = type(dataset), len(dataset) if isinstance(dataset, Sized) else None
    if likeness in _profiled:
        return
    _profiled.add(likeness)
    try:
        text = str(profile(loader))
    except Exception as error:  # The script must run as it would without us.
        text = f"It failed: {describe_error(error)}"
    name = type(dataset).__name__
    sys.stderr.write(printable(f"torchdata-ext: the profile of a loader of {name}.\n{text}\n"))


def _verdict(number: int, record: LoaderRecord) -> str:
    loader = record.loader()
    lines = [f"loader {number}, a {record.name}:", *str(loader.stats).splitlines()]
    failures = loader.failures
    if failures:
        count = counted(len(failures), "failure")
        lines.append(f"It survived {count}. The last: {failures[-1]._headline}")
    return "\n  ".join(lines)


def _print_verdicts(who: str, records: list[LoaderRecord]) -> None:
    numbered = list(enumerate(records, 1))
    hidden = max(len(numbered) - 2 * _ENDS, 0)
    del numbered[_ENDS : _ENDS + hidden]
    texts = [_verdict(*pair) for pair in numbered]
    if hidden:
        texts.insert(_ENDS, f"{counted(hidden, 'more loader')} ran.")
    # One write, so that the lines of several ranks don't mix.
    sys.stderr.write(printable("".join(f"{who}: {text}\n" for text in texts)))
