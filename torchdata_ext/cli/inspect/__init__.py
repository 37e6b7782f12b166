"""`inspect` says what is in some files, and prints the line that loads them.

For HDF5, `arrays` and `writers` find what could be keys, `sources` finds the like groups, and
`line` draws up calls, of which `trial` runs each until one works. `advice` is on slow chunks.
`hdf5` and `speech` put together what `printing` shows.
"""

import argparse
import json
import textwrap
from typing import Any

from torchdata_ext.cli.inspect import hdf5 as inspect_hdf5
from torchdata_ext.cli.inspect import speech as inspect_speech
from torchdata_ext.cli.inspect.printing import show, wrapped
from torchdata_ext.cli.targets import sort_paths


def run(arguments: argparse.Namespace) -> int:
    """Print what was found. The exit code is 1 if a result lists any `problems`."""
    hdf5, speech = sort_paths(arguments.paths)
    given = arguments.paths[0] if len(arguments.paths) == 1 and not speech else hdf5
    results = []
    if hdf5:
        results.append(inspect_hdf5.describe(hdf5, given))
    if speech:
        results.append(inspect_speech.describe(speech, arguments))
    if arguments.json:
        print(json.dumps([found for found, _ in results]))
    else:
        for found, summary in results:
            show(summary, _paragraphs(found))
    return 1 if any(found.get("problems") for found, _ in results) else 0


def _paragraphs(found: dict[str, Any]) -> list[str]:
    """Return the text that follows a result's table."""
    paragraphs = []
    if found["python"]:
        call = wrapped(found["python"]) if found["kind"] == "hdf5" else found["python"]
        paragraphs.append(f"Load it with:\n{textwrap.indent(call, '    ')}")
    if found["kind"] == "hdf5":
        paragraphs += inspect_hdf5.explanation(found)
    return paragraphs + found["advice"]
