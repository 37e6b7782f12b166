"""A mutated manifest or shard gives samples or one of our errors, and nothing else."""

import gzip
import random
import shutil
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.speech.fuzz import mutated, read_all
from tests.speech.shard_writers import WAVS, write_tar
from torchdata_ext import DataError, SeqbinAudioDataset

SHAR = ROOT / "tests/fixtures/shards/shar"
SEEDS = {
    "m.csv": (
        'id,path,begin_time,end_time,channel,text\nu,a.wav,0.01,0.02,A,"x\ny"\nv,a.wav,0,0.03,0,z'
    ),
    "m.tsv": "id\taudio\nu\ta.wav:10:20\nv\ta.zip:0:844",
    "list": "a.wav|one two|0\na|three four|1",
    "dev.tsv": "9\t1.wav\tHi\thi\th i |\t400\tMALE",
    "m.json": (
        '{"audios": [{"path": "a.wav", "segments": [{"sid": 1, "begin_time": 0, "end_time": '
        "0.01}]}]}"
    ),
    "nemo.json": (
        '{"audio_filepath": "u-sub1.wav", "shard_id": 0, "text_filepath": "list", '
        '"channel_selector": 0}'
    ),
    "wav.scp": (
        "u flac -c -d a.wav | sox -t wav - -r 16k -t wav - remix 1 |\nv ffmpeg -i a.wav -ar 8000 "
        "-f wav - |"
    ),
    "cuts.000000.jsonl": gzip.decompress((SHAR / "cuts.000000.jsonl.gz").read_bytes()).decode(),
}


def mutate_all(seeds):
    for name in ("a.wav", "a.zip", "1.wav"):
        Path(name).write_bytes(WAVS[0])
    shutil.copy(SHAR / "recording.000000.tar", ".")
    tar = write_tar(
        Path("audio_0.tar"), {"u.json": '{"start": 0, "end": 1}', "u.txt": "x", "u.wav": WAVS[0]}
    )
    originals = {name: text.encode() for name, text in SEEDS.items()} | {
        "shard.tar": tar.read_bytes()
    }
    for name, data in originals.items():
        Path(name).write_bytes(data)
        assert SeqbinAudioDataset(name)[0]["audio"].any()
        for seed in seeds:
            Path(name).write_bytes(mutated(data, random.Random(seed), 2600))
            try:
                read_all(SeqbinAudioDataset(name, fields="id"))
            except (DataError, FileNotFoundError):
                pass
            except Exception as error:
                raise AssertionError(f"seed {seed}, {name}") from error
        Path(name).write_bytes(data)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_mutated_manifests_and_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mutate_all(range(150))
