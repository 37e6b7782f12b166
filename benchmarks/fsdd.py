"""Train a digit classifier on the Free Spoken Digit Dataset, packed into seqbin files.

Takes 0 to 4 of each speaker and digit are held out, as the dataset's authors suggest.
"""

import argparse
import json
import tempfile
from pathlib import Path

import soundfile
import torch
from torch import nn

from torchdata_ext import BucketBatchSampler, DataLoader, PadCollate, SeqbinAudioDataset, SeqbinWriter


def pack(recordings, folder, name, per_file=1000):
    with open(folder / f"{name}.jsonl", "w") as manifest:
        for first in range(0, len(recordings), per_file):
            shard = f"{name}{first // per_file}.seqbin"
            with SeqbinWriter(folder / shard) as writer:
                for path in recordings[first : first + per_file]:
                    entry = f"{shard}_{writer.add(path.read_bytes())}"
                    line = {"audio_filepath": entry, "duration": soundfile.info(path).duration, "text": path.stem}
                    print(json.dumps(line), file=manifest)
    return folder / f"{name}.jsonl"


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        layers = []
        for inputs in (129, 64, 64):
            layers += [nn.Conv1d(inputs, 64, 5, padding=2), nn.BatchNorm1d(64), nn.ReLU()]
        self.layers, self.out = nn.Sequential(*layers), nn.Linear(64, 10)

    def forward(self, audio, lengths):
        audio = audio / audio.abs().amax(1, keepdim=True)
        spectrum = torch.stft(audio, 256, 80, window=torch.hann_window(256), return_complex=True)
        hidden = self.layers((spectrum.abs() + 1e-2).log())
        real = torch.arange(hidden.shape[2]) <= lengths[:, None] // 80
        return self.out((hidden * real[:, None]).amax(2))


def batches(manifest):
    dataset = SeqbinAudioDataset(manifest)
    sampler = BucketBatchSampler(dataset.durations, max_batch_length=20)
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollate(), num_workers=2)


def digits(batch):
    return torch.tensor([int(name[0]) for name in batch["text"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the recordings, named digit_speaker_take.wav")
    parser.add_argument("--epochs", type=int, default=8)
    arguments = parser.parse_args()
    recordings = sorted(arguments.folder.rglob("*_*_*.wav"))
    if not recordings:
        parser.error(f"no recordings in {arguments.folder}")
    held_out = [path for path in recordings if int(path.stem.split("_")[2]) < 5]
    torch.manual_seed(0)
    model = Classifier()
    optimiser = torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        train = batches(pack(sorted(set(recordings) - set(held_out)), Path(folder), "train"))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, arguments.epochs * len(train))
        for epoch in range(arguments.epochs):
            for batch in train:
                loss = nn.functional.cross_entropy(model(batch["audio"], batch["audio_lengths"]), digits(batch))
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                schedule.step()
            print(f"epoch {epoch}: loss {loss.item():.3f}")
        model.eval()
        correct = 0
        with torch.no_grad():
            for batch in batches(pack(held_out, Path(folder), "test")):
                correct += int((model(batch["audio"], batch["audio_lengths"]).argmax(1) == digits(batch)).sum())
    print(f"{correct} of {len(held_out)} held-out takes recognised: {correct / len(held_out):.1%} (target: over 80%)")


if __name__ == "__main__":
    main()
