"""Running `inspect`, and then the line that it printed."""

import ast
import warnings

import torchdata_ext
from tests.cli.running import result


def inspected(capsys, *paths):
    """Return what was found, and the dataset of its line, which must give no warning."""
    (found,) = result(capsys, "inspect", *paths)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        dataset = eval(found["python"], vars(torchdata_ext).copy())
        assert len(dataset) == found["samples"]
        dataset[[0, len(dataset) // 2, -1]]
    return found, dataset


def keys(found):
    """Return the line without the call's name, the files and the keys' names."""
    call = ast.parse(found["python"], mode="eval").body
    columns = ", ".join(map(ast.unparse, call.args[1].values))
    return ", ".join([f"[{columns}]", *map(ast.unparse, call.keywords)])


def left_out(found):
    return {one["name"]: one["reason"] for one in found["left_out"]}
