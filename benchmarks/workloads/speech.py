"""Utterances of 4 to 20 s at 16 kHz, into padded float32 batches of 400 s.

We read them packed, and others loose.
"""

import functools
import json

import numpy as np
import soundfile
import torch
from torch.utils import data

from benchmarks.baselines import loaders, recipes
from benchmarks.baselines import speech as baselines
from benchmarks.harness import CORES, Contender, Endless, installed
from benchmarks.workloads.base import Workload, loading
from torchdata_ext import (
    BucketBatchSampler,
    DataLoader,
    LogMel,
    PadCollate,
    SeqbinAudioDataset,
    SeqbinWriter,
)

RATE = 16_000


def write_corpus(format, count, folder):
    """Write coloured noise, which FLAC shrinks about as much as it does speech, as loose files and
    as a seqbin file.
    """
    from scipy.signal import lfilter

    random = np.random.default_rng(0)
    sound = lfilter([1], [1, -1.6, 0.7], random.normal(0, 100, 60 * RATE)).astype(np.int16)
    with (
        SeqbinWriter(folder / "all.seqbin") as writer,
        open(folder / "packed.jsonl", "w") as manifest,
    ):
        for number in range(count):
            frames, first = int(random.integers(4 * RATE, 20 * RATE)), random.integers(40 * RATE)
            soundfile.write(
                path := folder / f"{number}.{format}", sound[first : first + frames], RATE
            )
            line = {
                "audio_filepath": f"all.seqbin_{writer.add(path.read_bytes())}",
                "duration": frames / RATE,
            }
            text = "".join(random.choice(list("abcdefgh"), frames // RATE))
            print(json.dumps({**line, "text": text, "file": str(path)}), file=manifest)


def write_filters(folder):
    import librosa

    np.save(folder / "mel.npy", librosa.filters.mel(sr=RATE, n_fft=400, n_mels=80).T)


class Wav(Workload):
    title, unit, format, count = "Speech: wav", "hours/s", "wav", 2000
    transform = None

    def __init__(self, folder):
        super().__init__(folder)
        write = functools.partial(write_corpus, self.format, self.count)
        self.manifest = self.files(f"{self.count}-{self.format}", write) / "packed.jsonl"
        lines = list(map(json.loads, self.manifest.read_text().splitlines()))
        self.paths, self.texts, durations = (
            [line[key] for line in lines] for key in ("file", "text", "duration")
        )
        self.batches = Endless(list(BucketBatchSampler(durations, max_batch_length=400)))

    def size(self, batch):
        return int(batch["audio_lengths"].sum()) / RATE / 3600

    def through_torch(self, name, dataset, collate):
        return loading(
            name, data.DataLoader, dataset, batch_sampler=self.batches, collate_fn=collate
        )

    def ours(self):
        return loading(
            "torchdata_ext",
            DataLoader,
            SeqbinAudioDataset(self.manifest, transform=self.transform),
            normalise=lambda batch: {
                key: value for key, value in batch.items() if key != "sample_rate"
            },
            batch_sampler=self.batches,
            collate_fn=PadCollate(),
        )

    def usual(self):
        return self.through_torch(
            "soundfile", recipes.LooseAudio(self.paths, self.texts), recipes.pad_audio
        )

    def on_spdl(self, name, decode):
        load = baselines.Decoded(self.paths, self.texts, decode).__getitems__
        return [
            Contender(name, functools.partial(loaders.spdl, load, self.batches), [CORES])
        ] * installed("spdl")

    def experts(self):
        own = self.through_torch(
            "`wave` and NumPy", recipes.WaveBatches(self.paths, self.texts), recipes.unchanged
        )
        return [own, *self.on_spdl("SPDL", baselines.spdl_wav)]


class Flac(Wav):
    title, format, count = "Speech: FLAC", "flac", 400

    def experts(self):
        dataset = baselines.Decoded(self.paths, self.texts, baselines.dr_flac)
        own = self.through_torch("miniaudio and NumPy", dataset, recipes.unchanged)
        return [own, *self.on_spdl("miniaudio on SPDL's threads", baselines.dr_flac)]


class LogMelFromWav(Wav):
    title, transform, tolerance = "Speech: wav to log-mel", LogMel(), 0.01

    def __init__(self, folder):
        super().__init__(folder)
        self.filters = torch.from_numpy(
            np.load(self.files("filters", write_filters) / "mel.npy")
        ).contiguous()

    def size(self, batch):
        return int(batch["features_lengths"].sum()) / 100 / 3600

    def usual(self):
        dataset = baselines.Stft(self.paths, self.texts, self.filters)
        return self.through_torch("soundfile and `torch.stft`", dataset, baselines.pad_features)

    def experts(self):
        dataset = baselines.Unfolded(self.paths, self.texts, self.filters)
        return [self.through_torch("`wave` and `torch.fft`", dataset, baselines.pad_features)]
