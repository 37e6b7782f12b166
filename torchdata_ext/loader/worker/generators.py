"""The random generators that a map-style dataset or a collate function holds.

Every worker gets the same copy of these, so under `seeding="batch"` we reseed them for each batch,
as we do the global streams. Under torch's seeding they run on untouched, and a cursor has their
states.
"""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

from torchdata_ext.compose.nesting import holder, leaves
from torchdata_ext.diagnostics.hazards import private_generators
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.system.generators import reseed, set_state, state_of

_LONG_SUM = 32  # Parts.
_MOST_WATCHED = 32  # Generators.

Labelled = list[tuple[str, Any]]
"""Generators, each after the label that its seeds derive from."""


class PrivateGenerators:
    """This finds the generators in the user's objects, and reseeds, saves or restores them.

    In a long sum of datasets, a batch pays only for the generators of the parts that it reads.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._by_path: dict[str, Any] = {}
        self._labelled: Labelled = []
        # By id: each generator, and a hash of its state then.
        self._first_states: dict[int, tuple[Any, int]] = {}
        self._part_numbers: dict[int, int] = {}  # By id, for a long sum.
        self._of_parts: dict[int, Labelled] = {}
        self._borrowed: dict[int, tuple[Any, Any]] = {}
        self.is_outdated = True
        """Whether to `find` them again before they are next saved."""

    def find(self) -> bool:
        """Look for them anew, and return whether any is at a new path."""
        known, config, self.is_outdated = self._by_path, self._config, False
        roots = {"dataset": config.dataset, "collate_fn": config.collate_fn}
        self._by_path = _generators_in(roots, every_dataset=False)
        parts = list(leaves(config.dataset, stacks=False)) if self._by_path else []
        if len(parts) > _LONG_SUM:
            self._part_numbers = {id(part): number for number, part in enumerate(parts)}
            self._labelled = self._label(_generators_in({"collate_fn": config.collate_fn}))
            self._of_parts = {}
        else:
            self._by_path = _generators_in(roots) if self._by_path else {}
            self._part_numbers, self._labelled = {}, self._label(self._by_path)
        return not self._by_path.keys() <= known.keys()

    def _label(self, by_path: dict[str, Any]) -> Labelled:
        """Label generators, with one label for those that were seeded alike.

        They must go on drawing alike, say for an image and its mask.
        """
        labelled, first_paths = [], dict[int, str]()
        for path, generator in by_path.items():
            if id(generator) not in self._first_states:
                first_state = hash(pickle.dumps(state_of(generator)))
                self._first_states[id(generator)] = generator, first_state
            _, state = self._first_states[id(generator)]
            labelled.append((first_paths.setdefault(state, path), generator))
        return labelled

    def _used_by(self, indices: Any) -> Labelled:
        if not self._part_numbers:
            return self._labelled
        labelled = list(self._labelled)
        if not self._config.batched:
            indices = [indices]
        parts = (holder(self._config.dataset, index) for index in indices)
        for key, part in {id(part): part for part in parts}.items():
            if key not in self._of_parts:
                roots = {f"part {self._part_numbers.get(key)}": part}
                self._of_parts[key] = self._label(_generators_in(roots))
            labelled += self._of_parts[key]
        return labelled

    def seed(self, key: tuple[int, ...], indices: Any) -> None:
        """Seed those that this batch may use from `key`."""
        for label, generator in self._used_by(indices):
            if id(generator) not in self._borrowed:
                self._borrowed[id(generator)] = generator, state_of(generator)
            reseed(generator, random_state.derive_seed(*key, label))

    def give_back(self) -> None:
        """Put each back as it was before we seeded it."""
        while self._borrowed:
            set_state(*self._borrowed.popitem()[1])

    def capture(self) -> bytes | None:
        """Return their states, pickled, or None if there are none.

        A long sum's would cost more than its batches.
        """
        if self.is_outdated:
            self.find()
        if not self._by_path or self._part_numbers:
            return None
        return pickle.dumps(
            {path: state_of(generator) for path, generator in self._by_path.items()}
        )

    def restore(self, captured: bytes | None) -> None:
        if captured is not None:
            self.find()
            for path, state in pickle.loads(captured).items():
                if path in self._by_path:
                    set_state(self._by_path[path], state)


def state_reader(roots: dict[str, Any]) -> Callable[[], object]:
    """Return a function whose value changes at each draw, global or from a generator in `roots`."""
    generators = list(_generators_in(roots).values())[:_MOST_WATCHED]
    if not generators:
        return random_state.capture
    return lambda: (random_state.capture(), pickle.dumps(list(map(state_of, generators))))


def _generators_in(roots: dict[str, Any], *, every_dataset: bool = True) -> dict[str, Any]:
    found = {}
    for path, generator, _ in private_generators(roots, every_dataset=every_dataset):
        with contextlib.suppress(Exception):  # A subclass may have no state.
            state_of(generator)
            found[path] = generator
    return found
