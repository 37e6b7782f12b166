import json
import os
import pickle
import subprocess

import pytest

from tests import internals, warm
from tests.hdf5.files import write
from tests.helpers import ENVIRONMENT, python_command, run_python
from tests.speech.corpus import corpus, write_manifest
from tests.storage.caching import fork_at_once, opener  # noqa: F401
from torchdata_ext import SeqbinAudioDataset

# ruff: noqa: F811


def large_manifest(folder, count=4000):
    corpus(folder, 2)
    lines = [
        {"audio_filepath": "a.seqbin_1", "duration": 0.1, "text": f"{k:>1000}"}
        for k in range(count)
    ]
    return write_manifest(folder / "large.jsonl", lines)


def test_a_quick_open_stores_nothing(tmp_path, monkeypatch):
    internals.replace(monkeypatch, store_index_after=100)
    SeqbinAudioDataset(corpus(tmp_path, 2)[0], index_cache=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "longer": lambda data: data + b"\0",
    "zeros": lambda data: bytes(len(data)),
    "later version": lambda data: data[:20] + b"\2" + data[21:],
    "length": lambda data: flipped(data, 30),
    "description": lambda data: flipped(data, 100),
    "array": lambda data: flipped(data, data.rindex(b"0123456")),
    "pickle": lambda data: pickle.dumps({"meta": {}}),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, opener, kind):
    manifest = corpus(tmp_path, 7)[0]
    opener(SeqbinAudioDataset, manifest)
    (entry,) = opener.entries()
    entry.write_bytes(DAMAGE[kind](whole := entry.read_bytes()))
    opener(SeqbinAudioDataset, manifest)
    assert opener.scanned == ["a.jsonl"] and entry.read_bytes() == whole


def test_an_unwritable_cache_is_no_error(tmp_path, opener):
    opener.folder = corpus(tmp_path, 2)[0] / "below a file"
    assert len(opener(SeqbinAudioDataset, tmp_path / "a.jsonl")) == 2


def test_a_full_disk_leaves_nothing(tmp_path):
    code = f"""
        import resource, signal
        from torchdata_ext import SeqbinAudioDataset
        from tests import internals
        internals.replace(None, store_index_after=0)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        manifest = {str(large_manifest(tmp_path))!r}
        assert len(SeqbinAudioDataset(manifest, index_cache="cache")) == 4000
    """
    run_python(code, tmp_path)
    assert os.listdir(tmp_path / "cache/indexes") == []


def test_old_versions_of_one_corpus_are_dropped(tmp_path, opener):
    for count in range(1, 7):
        (tmp_path / "a.seqbin").unlink(missing_ok=True)
        opener(SeqbinAudioDataset, corpus(tmp_path, count)[0])
    assert len(opener.entries()) == 3


def test_other_code_makes_its_own_index(tmp_path, opener, monkeypatch):
    opener.twice(SeqbinAudioDataset, manifest := corpus(tmp_path, 2)[0])
    internals.replace(monkeypatch, code_digest=lambda *_: "other")
    opener(SeqbinAudioDataset, manifest)
    assert opener.scanned == ["a.jsonl"]


RACE = """
    import json, os, sys
    from torchdata_ext import SeqbinAudioDataset
    from tests import internals
    pieces, (go, start) = internals.get("write_index"), os.pipe()

    def dying(draft):
        for number, piece in enumerate(pieces(draft)):
            if number == 3 * rank:
                os.kill(os.getpid(), 9)
            yield piece

    for rank in range(8):
        if not os.fork():
            os.close(start), os.read(go, 1)
            internals.replace(None, store_index_after=0, write_index=dying if rank % 2 else pieces)
            texts = SeqbinAudioDataset("large.jsonl", index_cache="cache").column("text")[:]
            os._exit(0 if list(map(int, texts)) == list(range(4000)) else 1)
    os.close(start)
    print(json.dumps([os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(8)]))
"""


def test_eight_processes_open_at_once_and_some_are_killed_while_writing(tmp_path):
    large_manifest(tmp_path)
    codes = json.loads(run_python(RACE, tmp_path).stdout)
    assert set(codes) <= {0, -9} and codes.count(0) >= 4
    assert len(list((tmp_path / "cache/indexes").glob("*.index"))) == 1


SHARING = """
    import pickle, shutil, sys
    import torch
    from torchdata_ext import ConcatHDF5Dataset, DataLoader, SeqbinAudioDataset
    from tests import internals

    def seen(samples):
        speech, groups = torch.utils.data.get_worker_info().dataset.datasets
        return (
            internals.mapped_index_arrays(speech, groups),
            int(samples[0]["text"]),
            int(samples[1]),
        )

    if __name__ == "__main__":
        internals.replace(None, store_index_after=0, map_index_from=1)
        speech = SeqbinAudioDataset("large.jsonl", index_cache="cache")
        groups = ConcatHDF5Dataset("a.h5", "x", groups="*", index_cache="cache")
        internals.list_chunks(groups)
        shutil.rmtree("cache")
        both = torch.utils.data.ConcatDataset([speech, groups])
        kind = {"ours": DataLoader, "torch": torch.utils.data.DataLoader}[sys.argv[1]]
        options = dict(num_workers=1, multiprocessing_context=sys.argv[2], collate_fn=seen)
        assert list(kind(both, batch_sampler=[[7, 4003]], **options)) == [([True] * 7, 7, 3)]
        assert int(pickle.loads(pickle.dumps(speech))[9]["text"]) == 9
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", [("ours", "spawn"), ("torch", "forkserver")], ids="-".join)
def test_workers_map_the_entry_even_after_it_is_deleted(tmp_path, how):
    large_manifest(tmp_path)
    write(tmp_path / "a.h5", {"chunks": (2,)}, **{"g/x": range(9)})
    done = subprocess.run(
        [*python_command(SHARING, tmp_path, warm.python()), *how],
        env=ENVIRONMENT,
        cwd=tmp_path,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
