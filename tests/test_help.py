"""`help()` explains every public name with its options, fields and methods, and `??` shows its
source.
"""

import ast
import dataclasses
import functools
import importlib.util
import inspect
import pydoc
import re
import textwrap
import typing
from pathlib import Path

import pytest
import torch

import torchdata_ext
from torchdata_ext import integrations

PACKAGE = Path(torchdata_ext.__file__).parent
RESULTS = {
    "LoaderStats": lambda: type(torchdata_ext.DataLoader(range(1)).stats),
    "Diagnosis": lambda: typing.get_type_hints(torchdata_ext.diagnose)["return"],
    "MapIterator": lambda: typing.get_origin(
        typing.get_type_hints(torchdata_ext.parallel_map)["return"]
    ),
    "Picture": lambda: typing.get_type_hints(torchdata_ext.plot)["return"],
}
"""The types that users get without importing them, found as users find them."""

every_name = pytest.mark.parametrize(
    "name", [*torchdata_ext.__all__, *integrations.__all__, *RESULTS]
)


def public(name):
    if name == "LoaderTrainer" and not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed")
    return (
        RESULTS[name]()
        if name in RESULTS
        else getattr(integrations if name in integrations.__all__ else torchdata_ext, name)
    )


def our_bases(thing):
    return [
        base
        for base in getattr(thing, "__mro__", ())
        if base.__module__.startswith("torchdata_ext")
    ]


def methods(thing):
    """The public methods and properties that we wrote, as functions."""
    found = {}
    for base in reversed(our_bases(thing)):
        for name, member in vars(base).items():
            if name[0] == "_" and name != "__call__":
                continue
            if isinstance(member, property | functools.cached_property):
                found[name] = member.fget if isinstance(member, property) else member.func
            elif inspect.isroutine(member):
                found[name] = getattr(thing, name)
    return found


def options(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} - {
        "self"
    }


def explained(*docstrings):
    """The names that have an entry, `name: Words` or `name, other: Words`, or stand in backticks in
    a sentence.
    """
    text = "\n".join(filter(None, docstrings))
    entries = re.findall(r"^ +(\w+(?:, \w+)*): +\S+ +\S+", text, re.MULTILINE)
    return {name for entry in entries for name in entry.split(", ")} | set(
        re.findall(r"`(\w+)`", text)
    )


def fields(thing):
    """The public attributes that the class declares, or that its constructor sets."""
    found = (
        {field.name for field in dataclasses.fields(thing)}
        if dataclasses.is_dataclass(thing)
        else set()
    )
    found |= set(getattr(thing, "_fields", ()))
    for base in our_bases(thing):
        for member in ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body:
            if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                stores = [
                    n
                    for n in ast.walk(member)
                    if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
                ]
                found |= {node.attr for node in stores if ast.unparse(node.value) == "self"}
    return {name for name in found if name[0] != "_"} - set(methods(thing))


def shown(thing):
    """The docstrings that help() shows at its top. It never shows the string below an attribute."""
    constructor = [base.__init__.__doc__ for base in our_bases(thing) if "__init__" in vars(base)][
        :1
    ]
    return [inspect.cleandoc(text) for text in (thing.__doc__, *constructor) if text]


def from_torch(thing):
    is_loader = isinstance(thing, type) and issubclass(thing, torch.utils.data.DataLoader)
    return options(torch.utils.data.DataLoader.__init__) if is_loader else set()


@every_name
def test_the_source_can_be_shown(name):
    thing = public(name)
    assert re.search(rf"^(class|def) {thing.__name__}\b", inspect.getsource(thing), re.MULTILINE)
    assert Path(inspect.getsourcefile(thing)).is_relative_to(PACKAGE)


@every_name
def test_help_explains_every_option_and_field(name):
    thing = public(name)
    wanted = fields(thing)
    if name not in RESULTS:  # Users never construct those.
        wanted |= options(thing.__init__ if isinstance(thing, type) else thing)
    assert sorted(wanted - from_torch(thing) - explained(*shown(thing))) == []
    assert shown(thing)[0].splitlines()[0] in pydoc.render_doc(thing, renderer=pydoc.plaintext)


@every_name
def test_help_explains_every_method_and_its_options(name):
    missing = []
    for method, function in methods(public(name)).items():
        # An inherited docstring counts, since help() shows it.
        if not (text := inspect.getdoc(function)):
            missing.append(method)
        else:
            # A required argument is usually the subject of the first sentence, and needs no entry.
            parameters = inspect.signature(function).parameters.values()
            optional = {p.name for p in parameters if p.default is not p.empty}
            missing += [f"{method}({option}=)" for option in optional - explained(text)]
    assert missing == []


def test_the_checks_notice_what_is_missing():
    text = "It has `a`, and b.\n\nArgs:\n    c, d: Two of them.\n    e:\n    f: Only.\n"
    assert explained(text) == {"a", "c", "d"}
    assert fields(torchdata_ext.LogMel) == {"mean", "std"}
    assert set(methods(torchdata_ext.FailureReport)) == {"to_json", "from_json"}
    assert {"padding", "set_epoch"} < set(methods(torchdata_ext.BucketBatchSampler))
