"""Which bytes and which files are asked for."""

import glob
import os
import random

import numpy as np
import pytest

from torchdata_ext.storage.paths import find_files
from torchdata_ext.storage.remote.batches import merged


@pytest.mark.parametrize("seed", range(12))
def test_merging_covers_every_range_and_wastes_little(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 10 ** int(rng.integers(2, 7)), 200)
    ranges = sorted(
        zip(rng.integers(2 * sizes.sum(), size=200).tolist(), sizes.tolist(), strict=True)
    )
    groups = merged(ranges)
    assert [k for *_, members in groups for k in members] == list(range(200))
    assert all(
        start <= ranges[k][0] and sum(ranges[k]) <= stop
        for start, stop, members in groups
        for k in members
    )
    assert sum(stop - start for start, stop, _ in groups) <= sizes.sum() * 33 / 32 + 1024 * (
        200 - len(groups)
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_glob_agrees_with_the_standard_library(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    for _ in range(60):
        folder = tmp_path.joinpath(*rng.choices(["a", "ab", ".a", "c.h5"], k=rng.randrange(4)))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / rng.choice(["a.h5", "b.h5", ".b.h5", "[b]"])).touch()
    (tmp_path / "link").symlink_to("a"), (tmp_path / "broken.h5").symlink_to("absent")
    monkeypatch.chdir(tmp_path)
    for _ in range(60):
        folders = rng.choices(
            ["*", "**", "a", "a*", ".*", ".a", "?", "a**", "absent"], k=rng.randrange(3)
        )
        last = rng.choice(
            ["*.h5", "*", "**", "[ab].h5", ".*", "[[]b]", "a.h5" if "*" in folders else "?.h5"]
        )
        pattern = rng.choice(["", "./", f"{tmp_path}/", "a/../"]) + "/".join([*folders, last])
        found = glob.glob(pattern, recursive=True)
        expected = sorted(
            {os.path.join(tmp_path, path) for path in found if not os.path.isdir(path)}
        )
        if expected := [path for path in expected if os.path.lexists(path)]:
            assert sorted(find_files(pattern, bool, "files")) == expected, pattern
        else:
            with pytest.raises(FileNotFoundError):
                find_files(pattern, bool, "files")
