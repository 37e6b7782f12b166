"""What the tests of stored indexes share."""

import os
import pickle
import warnings

import pytest

from tests import internals
from tests.helpers import assert_same


class Opener:
    """This opens datasets through a store of its own, and checks each against one that is opened
    without.
    """

    def __init__(self, folder, monkeypatch):
        self.folder, self.scanned, self.warnings = folder, [], []
        internals.replace(monkeypatch, store_index_after=0)
        internals.replace(monkeypatch, fork_scans_after=1000)
        watched = internals.get("index_source")

        def counted(indexer, number):
            if indexer.store is not None:
                self.scanned.append(os.path.basename(indexer.names[number]))
            return watched(indexer, number)

        internals.replace(monkeypatch, index_source=counted)

    def __call__(self, kind, *arguments, **options):
        found = []
        for index_cache in (False, self.folder):
            self.scanned.clear()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                # Python's own, from 3.12.
                warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
                dataset = kind(*arguments, **options, index_cache=index_cache)
            self.warnings, scanned = [str(one.message) for one in caught], list(self.scanned)
            found.append([described(dataset), self.warnings])
        assert_same(found[1], found[0])
        assert_same(described(pickle.loads(pickle.dumps(dataset))), found[0][0])
        self.scanned[:] = scanned
        return dataset

    def twice(self, *arguments, **options):
        """Open, and open again with no scan."""
        self(*arguments, **options)
        dataset = self(*arguments, **options)
        assert self.scanned == []
        return dataset

    def entries(self):
        return sorted((self.folder / "indexes").iterdir())


def described(dataset):
    def sample(number):
        try:
            return dataset[number]
        except Exception as error:
            return repr(error)

    with warnings.catch_warnings(action="ignore"):
        samples = list(map(sample, range(len(dataset))))
    return [
        samples,
        repr(dataset),
        getattr(dataset, "durations", None),
        list(getattr(dataset, "sources", ())),
    ]


@pytest.fixture
def opener(tmp_path_factory, monkeypatch):
    return Opener(tmp_path_factory.mktemp("cache"), monkeypatch)


def fork_at_once(monkeypatch):
    internals.replace(monkeypatch, scan_trial_seconds=0)
    internals.replace(monkeypatch, fork_scans_after=0)
    internals.replace(monkeypatch, scan_processes=lambda: 3)


def rewrite_unnoticeably(path, old, new):
    """Change a file, and keep its size, inode and time of modification."""
    status, data = path.stat(), path.read_bytes()
    assert old in data and len(old) == len(new)
    path.write_bytes(data.replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
