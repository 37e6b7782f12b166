"""Pickling for workers that aren't forked. Only they need cloudpickle, so this is imported late."""

import io
import marshal
import sys
import types
from collections import ChainMap
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from torchdata_ext.loader.transport.pickling import Reducers, known_reference


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This sends lambdas and classes from `__main__` by value.

    Without `reducers`, shared tensors go as handles.

    `reduce_object` may take over any other object, as `reducer_override` would.
    """

    def __init__(
        self,
        file: io.BytesIO,
        *,
        main_by_name: bool = False,
        known: Mapping[int, int] = {},
        reducers: Reducers | None = None,
        reduce_object: Callable[[Any], Any] = lambda value: NotImplemented,
    ) -> None:
        if reducers is None:
            table: Any = {
                **cloudpickle.Pickler.dispatch_table,
                **ForkingPickler(io.BytesIO()).dispatch_table,
            }
        else:
            table = ChainMap(cloudpickle.Pickler.dispatch_table, reducers)
        self.dispatch_table = table
        # Protocol 5 would make a read-only array of a read-only array, unlike torch's loader. Our
        # reducers see to that.
        super().__init__(file, protocol=4 if reducers is None else 5)
        self._main_by_name, self._known, self._reduce_object = main_by_name, known, reduce_object
        self.by_value: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            # cloudpickle would drop the file's name, which stacks and profiles need.
            return marshal.loads, (marshal.dumps(value),)
        if not isinstance(value, type | types.FunctionType):
            return self._reduce_object(value)
        if id(value) in self._known:
            return known_reference(self._known[id(value)])
        main = sys.modules["__main__"]
        if self._main_by_name and getattr(main, value.__qualname__, None) is value:
            return NotImplemented
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented:
            self.by_value.append(value)
        return reduced
