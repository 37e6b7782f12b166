"""The one way in for tests of behaviour, which otherwise use only public names.

Some behaviour needs a limit lowered, so that small inputs take the path of large ones. Some needs a
step watched or broken. Each such place has a name here that says what it means, so a change to the
package changes only this folder. Tests of pure units are in `units` and `kernels`, and import what
they test.
"""

import dataclasses
import pkgutil

from tests.internals import hdf5, loader, shared, speech
from tests.internals.hdf5 import *  # noqa: F403
from tests.internals.loader import *  # noqa: F403
from tests.internals.shared import *  # noqa: F403

PLACES = hdf5.PLACES | speech.PLACES | loader.PLACES | shared.PLACES


@dataclasses.dataclass
class Call:
    arguments: tuple
    result: object = None


def get(name):
    return pkgutil.resolve_name(f"torchdata_ext.{PLACES[name]}")


def replace(monkeypatch, **values):
    """A script has no `monkeypatch`, and passes None to replace for good."""
    for name, value in values.items():
        get(name)  # It must exist.
        module, _, path = PLACES[name].partition(":")
        owner, _, attribute = path.rpartition(".")
        owner = pkgutil.resolve_name(f"torchdata_ext.{module}:{owner}")
        (setattr if monkeypatch is None else monkeypatch.setattr)(owner, attribute, value)


def spy(monkeypatch, name):
    """Return a list that gets each call of this function."""
    calls, function = [], get(name)

    def noting(*arguments):
        calls.append(call := Call(arguments))
        call.result = function(*arguments)
        return call.result

    replace(monkeypatch, **{name: noting})
    return calls


def mapped_index_arrays(corpus, groups):
    """Return for each large array of a speech and an HDF5 dataset's indexes whether it lies in a
    mapped file.
    """
    return list(map(shared.is_mapped, speech.index_arrays(corpus) + hdf5.index_arrays(groups)))
