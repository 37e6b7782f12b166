"""`torchdata-ext`: arguments, errors and exit codes."""

import argparse
import io
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torchdata_ext.cli import demo, inspect, pack, run, verify
from torchdata_ext.cli.repack import command as repack
from torchdata_ext.core.display import printable
from torchdata_ext.diagnostics.report import WorkerCrashError
from torchdata_ext.storage import paths
from torchdata_ext.storage.remote.urls import is_url
from torchdata_ext.system.threads import usable_cores

_EXIT_CODES = (
    "Exit codes: 0 for success, 1 for bad or missing data, 2 for wrong arguments, 130 for an "
    "interrupt."
)
_COMMANDS = {
    "inspect": "show what is in HDF5 files or a speech corpus, and the Python that loads it",
    "verify": "read every sample in crash-proof workers, and list each bad one",
    "pack": "turn manifests, audio, tar, Arrow or parquet files into seqbin shards and a manifest",
    "repack": "copy HDF5 files, chunked for the way that they will be read",
    "demo": "train on generated data beside torch's loader, and show a crash report",
    "run": "run a script with our engine under every torch loader, and print each loader's verdict",
}
_FLAGS = {
    "split=": "--split NAME",
    "missing_text=": "--missing-text drop|empty",
    "columns=": "--column ROLE=NAME, or ROLE= for None",
    "array_fields=": "--array-field NAME",
    "root=": "--root FOLDER",
    "raw_sample_rate=": "--raw-sample-rate HZ",
}
"""The spelling here of each option that a dataset's errors may name."""


def _at_least(least: float, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) < 1e12:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return kind(text)

    return number


def _role_and_name(text: str) -> tuple[str, str | None]:
    role, equals, name = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("must be ROLE=NAME, such as text=sentence")
    return role, name or None


def _local(path: str) -> str:
    if is_url(path):
        raise argparse.ArgumentTypeError("must be a local folder. Upload it afterwards")
    return path


def _add_data_options(parser: argparse.ArgumentParser, *, workers: bool) -> None:
    """Add the options of every command that reads speech."""
    add = parser.add_argument
    add(
        "--split",
        action="append",
        metavar="NAME",
        help="a split of a corpus's folder; repeat it for several",
    )
    add(
        "--missing-text",
        choices=("drop", "empty"),
        help="what to do with an utterance that alone has no text",
    )
    add(
        "--array-field",
        action="append",
        metavar="NAME",
        help="a column of arrays, such as tokens, or '' for none; by default each that looks so",
    )
    add("--root", help="where a manifest's relative paths start")
    add(
        "--column",
        type=_role_and_name,
        action="append",
        default=[],
        metavar="ROLE=NAME",
        help=(
            "a manifest's name for audio, text, id, channel, duration, offset, end, "
            "first_sample or end_sample"
        ),
    )
    add(
        "--raw-sample-rate",
        type=_at_least(1),
        default=8000,
        metavar="HZ",
        help="of seqbin entries with no header",
    )
    _add_common_options(parser, workers=workers)


def _add_common_options(parser: argparse.ArgumentParser, *, workers: bool) -> None:
    add = parser.add_argument
    if workers:
        add(
            "--workers",
            type=_at_least(1),
            default=min(usable_cores(), 16),
            metavar="N",
            help="worker processes",
        )
    add("--json", action="store_true", help="print the result as JSON")


def _add_pack_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE")
    add(
        "output",
        type=_local,
        metavar="OUTPUT",
        help="a new folder, which appears only when it is complete",
    )
    add(
        "--flac",
        action="store_true",
        help="store as FLAC: half the size of wav, and slower to load",
    )
    add("--sample-rate", type=_at_least(1), metavar="HZ", help="resample, to 16 bits")
    add(
        "--audio-field",
        action="append",
        metavar="NAME",
        help=(
            "a further column of audio to cut and pack, or '' for none; by default each that names "
            "audio files"
        ),
    )
    add(
        "--shard-mb",
        type=_at_least(0.001, float),
        default=2000,
        metavar="MB",
        help="the size of a shard (2000)",
    )
    add(
        "--offset-bytes",
        type=int,
        choices=(4, 8),
        default=4,
        help="8 allows larger shards, but not the original reader",
    )
    add(
        "--skip-bad",
        action="store_true",
        help="leave out and list damaged audio, instead of stopping",
    )
    add("--overwrite", action="store_true", help="replace the output of an earlier run")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchdata-ext", description="Fast data loading for PyTorch.", epilog=_EXIT_CODES
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[..., int | None] | None) -> argparse.ArgumentParser:
        about = _COMMANDS[name]
        one = commands.add_parser(name, help=about, description=about, epilog=_EXIT_CODES)
        one.set_defaults(run=action)
        return one

    inspecting = command("inspect", inspect.run)
    inspecting.add_argument("paths", nargs="+", metavar="PATH")
    _add_data_options(inspecting, workers=False)
    verifying = command("verify", verify.run)
    verifying.add_argument("paths", nargs="+", metavar="PATH")
    _add_data_options(verifying, workers=True)
    packing = command("pack", pack.run)
    _add_pack_arguments(packing)
    _add_data_options(packing, workers=True)
    repacking = command("repack", repack.run)
    repacking.add_argument("sources", nargs="+", metavar="SOURCE", help="files, folders or globs")
    repacking.add_argument(
        "output",
        type=_local,
        metavar="OUTPUT",
        help="a new folder, or for one file a new file; it appears only when it is complete",
    )
    repack.add_options(repacking)
    _add_common_options(repacking, workers=True)
    command("demo", lambda _: demo.run())
    run.add_arguments(command("run", None))  # `main` launches it, with no handling of errors.
    return parser


def _say(message: object, *_: object, **__: object) -> None:
    """Print an error or a warning. It also takes the arguments of `warnings.showwarning`."""
    print(printable(f"torchdata-ext: {message}"), file=sys.stderr)


def _take_secrets(arguments: argparse.Namespace) -> None:
    """Replace each URL by its name, since the commands print their arguments back."""
    given = vars(arguments)
    for name in given.keys() & {"paths", "sources"}:
        given[name] = [paths.name_of(path) if is_url(path) else path for path in given[name]]
    if is_url(given.get("root") or ""):
        given["root"] = paths.name_of(given["root"])


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or on the command line, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As stderr does. Windows' cp1252 lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    if "script" in arguments:
        return run.launch(arguments, replace_this_process=argv is None)
    # So that a scheduler's stop cleans up as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(), paths.opening():
            warnings.showwarning = _say
            _take_secrets(arguments)
            return arguments.run(arguments) or 0
    except BrokenPipeError:
        return 1
    except (ValueError, OSError, ImportError, WorkerCrashError) as error:
        flags = [f"{option} is {flag}" for option, flag in _FLAGS.items() if option in str(error)]
        _say(f"{error} (Here, {'; '.join(flags)}.)" if flags else error)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
