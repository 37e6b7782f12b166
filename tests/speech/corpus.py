"""Making audio, seqbin files and manifests for tests."""

import io
import json

import numpy as np
import soundfile
import torch

from torchdata_ext import SeqbinWriter


def noise(frames, channels=1, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, (frames, channels))


def encode(audio, rate=16_000, format="WAV", subtype=None, endian=None):
    file = io.BytesIO()
    soundfile.write(file, audio, rate, subtype, endian, format)
    return file.getvalue()


def decode(data):
    """By soundfile, as `[channels, time]`."""
    return torch.from_numpy(
        soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T.copy()
    )


def write_seqbin(path, entries):
    with SeqbinWriter(path) as writer:
        for entry in entries:
            writer.add(entry)
    return path


def write_manifest(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def corpus(folder, count=20, format="WAV"):
    """A manifest over one seqbin file, and each utterance's audio. Texts are the indices."""
    entries = [
        encode(noise(3000 + 917 * (k * 7 % count), seed=k), format=format) for k in range(count)
    ]
    write_seqbin(folder / "a.seqbin", entries)
    audio = [decode(entry)[0] for entry in entries]
    lines = [
        {"audio_filepath": f"a.seqbin_{k + 1}", "duration": len(audio[k]) / 16_000, "text": str(k)}
        for k in range(count)
    ]
    return write_manifest(folder / "a.jsonl", lines), audio
