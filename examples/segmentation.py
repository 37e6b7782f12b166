"""Segment volumes: train on patches, half of them centred on foreground, and predict with overlap.

Each file has `raw` as [channel, z, y, x], and for training `label` as [z, y, x].

python segmentation.py "train/*.h5" scan.h5 prediction.h5
"""

import sys

import h5py
import numpy as np
import torch

import torchdata_ext as tx

files, scan, output = sys.argv[1:]
torch.manual_seed(0)

raw = tx.Column("raw", axis=(1, 2, 3), dtype="float32")
patches = tx.ConcatHDF5Dataset(files, (raw, "label"), window=(32, 32, 32), stride=8)
is_foreground = patches.column("label")[:, 16, 16, 16] > 0
weights = np.where(is_foreground, 1 / is_foreground.sum(), 1 / (~is_foreground).sum())
sampler = torch.utils.data.WeightedRandomSampler(weights, 40)
loader = tx.DataLoader(patches, batch_size=4, sampler=sampler, num_workers=2)

model = torch.nn.Conv3d(len(patches[0][0]), 2, 3, padding=1)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
for epoch in range(3):
    for images, labels in loader:
        loss = torch.nn.functional.cross_entropy(model(images), labels.long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

tiles = tx.ConcatHDF5Dataset(scan, (raw, tx.Column.ROW), window=(32, 32, 32), stride=16, cover=True)
votes = torch.zeros(2, *(tiles[-1][1] + 32))
for images, origins in tx.DataLoader(tiles, batch_size=4):
    for scores, (z, y, x) in zip(model(images).detach().softmax(1), origins, strict=True):
        votes[:, z : z + 32, y : y + 32, x : x + 32] += scores
with h5py.File(output, "w") as file:
    file["label"] = votes.argmax(0).byte().numpy()
