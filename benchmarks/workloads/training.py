"""Whole runs of `benchmarks.train`, timed from the start of a new process to its end."""

import functools
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import train
from benchmarks.harness import Contender, best_of
from benchmarks.workloads import hdf5, speech
from benchmarks.workloads.base import Workload
from torchdata_ext import BucketBatchSampler, SeqbinAudioDataset


class WholeRun(Workload):
    """A contender's `make(workers)` gives the arguments of `train`."""

    unit = "runs/minute"
    job: str
    names: dict[str, str]
    data: Path

    def __init__(self, folder):
        super().__init__(folder)
        self.losses = []

    def _side(self, side, name):
        return Contender(name, lambda workers: (self.job, side, self.data, workers))

    def ours(self):
        return self._side("ours", "torchdata_ext")

    def usual(self):
        return self._side("usual", self.names["usual"])

    def experts(self):
        return [self._side("expert", self.names["expert"])]

    def best(self, contenders, stretch):
        """Try one epoch in this process, which saves the imports."""

        def trial(workers):
            began = time.perf_counter()
            train.train(*contender.make(workers), epochs=1)
            return 1 / (time.perf_counter() - began)

        (contender,), threads = contenders, torch.get_num_threads()
        torch.set_num_threads(1)
        setting = best_of(
            {workers: functools.partial(trial, workers) for workers in contender.settings},
            again=False,
        )
        torch.set_num_threads(threads)
        return contender, setting

    def check(self, chosen):
        """Each run's loss is checked as it comes."""

    def rate(self, contender, setting, stretch):
        command = [
            sys.executable,
            *["-P"] * sys.flags.safe_path,
            "-m",
            train.__name__,
            *map(str, contender.make(setting)),
        ]
        began = time.perf_counter()
        self.losses.append(float(subprocess.check_output(command)))
        seconds = time.perf_counter() - began
        if not np.isclose(self.losses[-1], self.losses[0], rtol=1e-2):
            raise SystemExit(f"{self.title}: {contender.name} ends at another loss: {self.losses}")
        return 60 / seconds


class _Pictures(hdf5.Rows):
    each, shape, dtype = 1500, (3, 32, 32), np.uint8


class OnHDF5(WholeRun):
    title, job = "A whole run: a small CNN on 12,000 images in HDF5", "hdf5"

    def __init__(self, folder):
        super().__init__(folder)
        self.names = {"usual": "h5py, a row at a time", "expert": "`np.memmap`"}
        self.data = Path(_Pictures(folder).paths[0]).parent


def _write_speech(folder):
    speech.write_corpus("wav", 400, folder)
    speech.write_filters(folder)
    batches = BucketBatchSampler(
        SeqbinAudioDataset(folder / "packed.jsonl").durations, max_batch_length=200
    )
    (folder / "batches.json").write_text(json.dumps(list(batches)))


class OnSpeech(WholeRun):
    title, job = "A whole run: a small CTC model on 80 minutes of wav", "speech"

    def __init__(self, folder):
        super().__init__(folder)
        self.names = {"usual": "soundfile and `torch.stft`", "expert": "`wave` and `torch.fft`"}
        self.data = self.files("training-speech", _write_speech)
