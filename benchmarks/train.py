"""Train a small model for three epochs, as a user's script would, and print the last epoch's mean
loss.

Every side sees the same samples, so their losses agree. Only ours imports our package.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils import data

from benchmarks.baselines import recipes, speech

EPOCHS = 3


def images_loader(side, folder, **workers):
    paths, keys = sorted(map(str, folder.glob("*.h5"))), ("x", "y")
    shuffled = {"batch_size": 128, "shuffle": True, "drop_last": True, **workers}
    if side == "ours":
        from torchdata_ext import ConcatHDF5Dataset, DataLoader

        return DataLoader(ConcatHDF5Dataset(paths, keys), **shuffled)
    if side == "usual":
        return data.DataLoader(
            data.ConcatDataset([recipes.OneHDF5File(path, keys) for path in paths]), **shuffled
        )
    dataset = recipes.MappedHDF5(paths, keys)
    batches = recipes.ShuffledBatches(len(dataset), 128)
    return data.DataLoader(dataset, batch_sampler=batches, collate_fn=recipes.unchanged, **workers)


def speech_loader(side, folder, **workers):
    options = {"batch_sampler": json.loads((folder / "batches.json").read_text()), **workers}
    if side == "ours":
        from torchdata_ext import DataLoader, LogMel, PadCollate, SeqbinAudioDataset

        dataset = SeqbinAudioDataset(folder / "packed.jsonl", transform=LogMel())
        return DataLoader(dataset, collate_fn=PadCollate(), **options)
    lines = list(map(json.loads, (folder / "packed.jsonl").read_text().splitlines()))
    kind, filters = speech.Stft if side == "usual" else speech.Unfolded, np.load(folder / "mel.npy")
    dataset = kind(
        [line["file"] for line in lines], [line["text"] for line in lines], torch.tensor(filters)
    )
    return data.DataLoader(dataset, collate_fn=speech.pad_features, **options)


def classifier():
    return nn.Sequential(
        nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 2, 2), nn.Flatten(), nn.Linear(512, 10)
    )


def images_loss(model, batch):
    return functional.cross_entropy(model(batch[0] / 8 - 1), batch[1] % 10)


def recogniser():
    return nn.Sequential(
        nn.Conv1d(80, 64, 8, 8), nn.ReLU(), nn.Conv1d(64, 64, 3, padding=1), nn.Conv1d(64, 9, 1)
    )


def speech_loss(model, batch):
    scores = model(batch["features"].transpose(1, 2) / 8).permute(2, 0, 1).log_softmax(2)
    letters = torch.tensor(
        [ord(letter) - ord("a") + 1 for text in batch["text"] for letter in text]
    )
    lengths = torch.tensor(list(map(len, batch["text"])))
    return functional.ctc_loss(scores, letters, batch["features_lengths"] // 8, lengths)


JOBS = {
    "hdf5": (images_loader, classifier, images_loss),
    "speech": (speech_loader, recogniser, speech_loss),
}


def train(job, side, folder, workers, epochs=EPOCHS):
    make_loader, make_model, loss_of = JOBS[job]
    loader = make_loader(side, folder, num_workers=workers, persistent_workers=workers > 0)
    torch.manual_seed(0)
    model = make_model()
    for _ in range(epochs):
        losses = []
        for batch in loader:
            model.zero_grad()
            (loss := loss_of(model, batch)).backward()
            with torch.no_grad():  # torch.optim would add seconds of imports to every side.
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
            losses.append(loss.item())
    return np.mean(losses)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The other cores are the loader's, as they are beside a GPU.
    print(train(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])))
