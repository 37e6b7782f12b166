"""What we are measured against. Nothing here imports our package."""

import importlib.util
import sys
from pathlib import Path

# The demo has some of the baselines. They are loaded by path, since importing our package would
# cost a baseline time, and since the package may be another commit's.
_spec = importlib.util.spec_from_file_location(
    "recipes", Path(__file__).parents[2] / "torchdata_ext/cli/recipes.py"
)
recipes = sys.modules["recipes"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(recipes)
