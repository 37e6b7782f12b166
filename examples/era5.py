"""Forecast ERA5's next step from the last two, with a split by date and normalised fields.

python era5.py "era5/*.nc" 2018-01-01
"""

import sys

import numpy as np
import torch

import torchdata_ext as tx

files, end = sys.argv[1:]
torch.manual_seed(0)

fields = tx.Column(["t", "z", "t2m"], concat=0, dtype="float32", window=3)
train = tx.ConcatHDF5Dataset(files, fields, continuous=True, where=lambda rows: rows["time"] < end)
valid = tx.ConcatHDF5Dataset(files, fields, continuous=True, where=lambda rows: rows["time"] >= end)
stats = train.column(0).statistics(keep=0)
mean, std = (torch.tensor(one).float()[:, None, None] for one in (stats.mean, stats.std))
loader = tx.DataLoader(train, batch_size=8, shuffle=True, num_workers=2)
valid_loader = tx.DataLoader(valid, batch_size=8)

model = torch.nn.Conv2d(2 * len(mean), len(mean), 3, padding=1)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def loss_of(batch):
    steps = (batch - mean) / std
    return torch.nn.functional.mse_loss(model(steps[:, :2].flatten(1, 2)), steps[:, 2])


for epoch in range(3):
    for batch in loader:
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {np.mean([loss_of(batch).item() for batch in valid_loader]):.3f}")
