"""Hours of audio per second into padded float32 batches of 400 s; utterances of 4-20 s at 16 kHz."""

import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from torch.utils import data

from benchmarks.harness import Contender, Endless, against, compare, parse_arguments
from torchdata_ext import BucketBatchSampler, DataLoader, PadCollate, SeqbinAudioDataset, SeqbinWriter
from torchdata_ext.cli.recipes import LooseAudio, pad_audio

RATE = 16_000


def wav(folder, arguments):
    random = np.random.default_rng(0)
    paths = [str(folder / f"{number}.wav") for number in range(2000)]
    with SeqbinWriter(folder / "all.seqbin") as writer, open(folder / "all.jsonl", "w") as manifest:
        for path in paths:
            frames = int(random.integers(4 * RATE, 20 * RATE))
            soundfile.write(path, random.integers(-3000, 3000, frames, np.int16), RATE)
            entry = f"all.seqbin_{writer.add(Path(path).read_bytes())}"
            print(json.dumps({"audio_filepath": entry, "duration": frames / RATE, "text": path}), file=manifest)
    ours, loose = SeqbinAudioDataset(folder / "all.jsonl"), LooseAudio(paths, paths)
    batches = Endless(list(BucketBatchSampler(ours.durations, max_batch_length=400)))
    contenders = [
        Contender(
            "torchdata_ext",
            lambda n: DataLoader(ours, batch_sampler=batches, collate_fn=PadCollate(), num_workers=n),
            normalise=lambda b: {k: v for k, v in b.items() if k != "sample_rate"},
        ),
        Contender(
            "loose files", lambda n: data.DataLoader(loose, batch_sampler=batches, collate_fn=pad_audio, num_workers=n)
        ),
    ]
    results = compare(
        "wav", contenders, arguments, unit="hours/s", size=lambda batch: int(batch["audio_lengths"].sum()) / RATE / 3600
    )
    against(results, 5, "loose files")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        wav(Path(name), parse_arguments(__doc__, ["wav"]))
