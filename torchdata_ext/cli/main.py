"""`torchdata-ext`: arguments, errors and exit codes."""

import argparse
import sys
from collections.abc import Sequence

from torchdata_ext.cli import demo
from torchdata_ext.core.display import printable
from torchdata_ext.core.errors import DataError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchdata-ext", description="Fast data loading for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "train on generated HDF5 and speech beside torch's loader, and show a crash report"
    commands.add_parser("demo", help=about, description=about).set_defaults(run=lambda _: demo.run())
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (DataError, OSError) as error:
        print(printable(f"torchdata-ext: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
