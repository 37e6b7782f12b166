"""Mutated seqbin files, audio and manifests, in a process with little memory to spare."""

import contextlib
import random
import resource
import warnings
from pathlib import Path

import psutil

from tests.speech.corpus import encode, noise, write_seqbin
from tests.speech.encoders import FIXTURES
from tests.speech.test_manifests import DIALECTS, WAVS
from torchdata_ext import DataError, SeqbinAudioDataset

WORDS = [
    b"\0",
    b"\xff\xff\xff\x7f",
    b"\xff" * 8,
    b"\0" * 4,
    b'"',
    b"\n",
    b",",
    b"\t",
    b"|",
    b"[" * 2000,
    b"{}",
    b"[]",
]
WORDS += [
    b"null",
    b"-1",
    b"1e999",
    b"9" * 5000,
    b"\\u0000",
    b"\\ud800",
    b"tar:a.wav#",
    b".seqbin_1",
    b"/" * 5000,
]
KALDI = {
    "kaldi/wav.scp": "a a.wav\nb b.wav\n",
    "kaldi/segments": "u a 0.1 0.4\nv b 0 -1\n",
    "kaldi/text": "u día\nv two\n",
    "kaldi/utt2dur": "u 0.3\nv 1.25\n",
}


def mutated(data, rng, reach):
    for _ in range(rng.choice([1, 1, 2, 5])):
        place, word = (
            rng.randrange(min(len(data), reach) + 1),
            rng.choice([rng.randbytes(1), rng.choice(WORDS)]),
        )
        data = (
            data[:place]
            + rng.choice([word, word, b""])
            + data[place + rng.choice([0, 1, len(word), len(word), 9]) :]
        )
    return data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data


def read_all(dataset):
    # Not list(dataset), which takes any IndexError for the end, and stops at the first damaged
    # sample.
    for index in range(len(dataset)):
        with contextlib.suppress(DataError):
            dataset[index]


def fuzz(count, first=0):
    warnings.simplefilter("ignore")
    for name, data in WAVS.items():
        Path(f"{name}.wav").write_bytes(data)
    kinds = [
        ("WAV", "PCM_16"),
        ("WAV", "IMA_ADPCM"),
        ("WAVEX", "FLOAT"),
        ("RF64", "PCM_24"),
        ("FLAC", None),
        ("OGG", None),
        *((name, None) for name in ("MP3", "AIFF", "CAF", "AU", "W64", "NIST")),
    ]
    audio = [encode(noise(300), 8000, *kind) for kind in kinds]
    fixtures = [path.read_bytes() for path in sorted(FIXTURES.iterdir())]
    container = write_seqbin(Path(f"seed{first}.seqbin"), audio[:3]).read_bytes()
    limit = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for seed in range(first, first + count):
        rng = random.Random(seed)
        inputs = {
            "x.seqbin": (container, 40),
            "x.wav": (rng.choice(audio), 100),
            "y.wav": (rng.choice(fixtures), rng.choice([100, 20_000])),
            "x": (rng.choice(DIALECTS).encode(), 999),
        }
        Path("kaldi").mkdir(exist_ok=True)
        for name, text in KALDI.items():
            Path(name).write_text(text)
        name = rng.choice(list(KALDI))
        inputs[name] = KALDI[name].encode(), 999
        for name, (data, reach) in inputs.items():
            Path(name).write_bytes(mutated(data, rng, reach))
            source = "kaldi" if name in KALDI else name
            try:
                read_all(SeqbinAudioDataset(source, sample_rate=rng.choice([None, 16_000])))
            except DataError:
                pass
            except Exception as error:
                if not (isinstance(error, FileNotFoundError) and source in ("x", "kaldi")):
                    raise AssertionError(f"seed {seed}, {name}") from error
