"""Python runs this as each process below `torchdata-ext run` starts, to put in our engine.

It imports neither torch nor torchdata_ext, since a script may first set variables such as
CUDA_VISIBLE_DEVICES, and most of a job's processes load no data. Those may also be an older Python,
so the syntax here is plain.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from typing import Any


def _take_over(loader_class: Any) -> None:
    replaced = loader_class.__iter__

    @functools.wraps(replaced)
    def __iter__(loader: Any) -> Any:
        try:
            from torchdata_ext.cli import run
        except ImportError as error:
            warnings.warn(
                f"torchdata-ext run leaves the loaders of {sys.executable} to torch: {error}",
                stacklevel=2,
            )
            return replaced(loader)
        return run.iterate(loader, replaced)

    loader_class.__iter__ = __iter__


class _Watcher:
    """This finder lets the others find torch's loader's module, and acts once that has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch.utils.data.dataloader":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = [finder for finder in later if hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path, target) for finder in finders)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_take_over(module: Any) -> None:
                execute(module)
                # One loader may serve many modules, as a zip file's does.
                if module.__name__ == name:
                    _take_over(module.DataLoader)

            spec.loader.exec_module = execute_and_take_over
        return spec


def _run_the_one_that_we_hide() -> None:
    ours = os.path.dirname(os.path.abspath(__file__))
    others = [folder for folder in sys.path if os.path.abspath(folder) != ours]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    _run_the_one_that_we_hide()
