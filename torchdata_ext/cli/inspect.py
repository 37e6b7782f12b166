"""`inspect`: what is in some files, how it would be read, and the Python that loads it."""

import argparse
import json

from torchdata_ext.cli import inspect_hdf5, inspect_speech
from torchdata_ext.cli.targets import sort_paths
from torchdata_ext.core.display import printable


def run(arguments: argparse.Namespace) -> int:
    """Print what was found. The exit code is 1 if a result lists any `problems`."""
    hdf5, speech = sort_paths(arguments.paths)
    given = arguments.paths[0] if len(arguments.paths) == 1 and not speech else hdf5
    results = [inspect_hdf5.describe(hdf5, given)] if hdf5 else []
    results += [inspect_speech.describe(speech, arguments)] if speech else []
    if arguments.json:
        print(json.dumps([found for found, _ in results]))
    else:
        for found, summary in results:
            loading = [f"Load it with:\n    {found['python']}"] if found["python"] else []
            loading += inspect_hdf5.explanation(found) if found["kind"] == "hdf5" else []
            print(summary.text(), *map(printable, loading + found["advice"]), sep="\n")
    return 1 if any(found.get("problems") for found, _ in results) else 0
