"""Carrying an exception out of a worker even if it won't pickle, and putting its cause in words."""

import contextlib
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchdata_ext.compose.tree import named_leaves
from torchdata_ext.core.display import shorten


class _UnquotedText(str):
    """This string is its own repr, or KeyError would show a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


@dataclass
class PackedError:
    """This is an exception taken apart, so that the parts that pickle can be put together."""

    # Address, module, name and pickle of each base.
    lineage: list[tuple[int, str, str, bytes | None]]
    args: bytes | None
    attributes: dict[str, bytes | None]

    @classmethod
    def pack(cls, error: BaseException, dumps: Callable[[Any], bytes]) -> "PackedError":
        """Take an exception apart. A part that `dumps` refuses is stored as None."""

        def attempt(value: Any) -> bytes | None:
            with contextlib.suppress(Exception):
                return dumps(value)
            return None

        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
        args = _builtin_base(type(error)).__reduce__(error)[1]
        return cls(
            [(id(kind), kind.__module__, kind.__qualname__, attempt(kind)) for kind in kinds],
            attempt(args),
            {name: attempt(value) for name, value in vars(error).items() if name != "__notes__"},
        )

    def unpack(self, message: str, loads: Callable[[bytes], Any]) -> BaseException:
        """Rebuild the exception, with `message` as its text or else as a note."""

        def attempt(data: bytes | None, default: Any) -> Any:
            with contextlib.suppress(Exception):
                return loads(data or b"")
            return default

        kind: Any = None
        for address, module, name, data in reversed(self.lineage):
            found = attempt(data, None) or _inherited(address, name)
            # A class made inside the worker is unknown here, so we make one of that name.
            kind = found or type(name.rpartition(".")[2], (kind,), {"__module__": module})
        args, base = attempt(self.args, ()), _builtin_base(kind)
        try:
            # The class's own constructor may want arguments that we don't have.
            error = base.__new__(kind, *args)
            base.__init__(error, *args)
        except Exception:
            return RuntimeError(message)
        vars(error).update({name: attempt(data, None) for name, data in self.attributes.items()})
        original = error.args
        # A frozen dataclass would refuse.
        BaseException.__setattr__(error, "args", (_UnquotedText(message),))
        with contextlib.suppress(Exception):
            if message in str(error):
                return error
        # This type builds its text from attributes, as OSError does.
        BaseException.__setattr__(error, "args", original)
        add_note(error, message)
        return error


def add_note(error: BaseException, note: str) -> None:
    """Do what `error.add_note` does, also for an error that refuses new attributes."""
    vars(error)["__notes__"] = [*vars(error).get("__notes__", ()), note]


def _builtin_base(kind: type) -> Any:
    return next(
        base
        for base in kind.__mro__
        if base.__module__ == "builtins" and issubclass(base, BaseException)
    )


def _subclasses(kind: type[BaseException]) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _inherited(address: int, name: str) -> type | None:
    """Find an exception class by its address and name, which a fork leaves the same."""
    for kind in _subclasses(BaseException):
        if (id(kind), kind.__qualname__) == (address, name):
            return kind
    return None


def describe_error(error: BaseException) -> str:
    with contextlib.suppress(Exception):
        return f"{type(error).__name__}: {error}"
    return type(error).__name__


def format_error(error: BaseException) -> str:
    """Return the traceback as text.

    The full form asks the error for attributes, which its class may refuse.
    """
    with contextlib.suppress(Exception):
        return "".join(traceback.format_exception(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{describe_error(error)}"


def _form(leaf: Any) -> str:
    if hasattr(leaf, "shape"):
        return f"shape {tuple(leaf.shape)}"
    if isinstance(leaf, int | float):
        return "a number"
    return "None" if leaf is None else type(leaf).__name__


def describe_mismatch(samples: Sequence[Any], indices: Sequence[Any] | None) -> str | None:
    """Name the first sample that differs in form from most, by its index or else its place."""

    def name(position: int) -> str:
        if indices is None:
            return f"item {position} of the batch"
        return f"sample {shorten(str(indices[position]))}"

    forms = [{path: _form(leaf) for path, leaf in named_leaves(sample)} for sample in samples]
    for path in dict.fromkeys(path for form in forms for path in form):
        column = [form.get(path, "nothing") for form in forms]
        usual = Counter(column).most_common(1)[0][0]
        odd = [position for position, form in enumerate(column) if form != usual]
        if odd:
            where = f" at {path}" if path else ""
            others = f" {len(odd) - 1} more differ." if len(odd) > 1 else ""
            return (
                f"Samples differ{where}: {name(odd[0])} has {column[odd[0]]}, "
                f"but {name(column.index(usual))} has {usual}.{others}"
            )
    return None
