"""The job of examples/era5.py, with xarray."""

import sys

import dask
import numpy as np
import torch
import xarray

files, end = sys.argv[1], np.datetime64(sys.argv[2])
torch.manual_seed(0)
dask.config.set(scheduler="synchronous")  # Its threads would hang in forked workers.


class Windows(torch.utils.data.Dataset):
    def __init__(self, fields):
        self.fields = fields

    def __len__(self):
        return len(self.fields) - 2

    def __getitem__(self, index):
        return torch.tensor(self.fields[index : index + 3].values)


axes = ["time", "latitude", "longitude"]
fields = xarray.open_mfdataset(files)[["t", "z", "t2m"]].to_stacked_array("channel", axes)
fields = fields.transpose("time", "channel", ...).astype("float32")
train, valid = fields[fields.time < end], fields[fields.time >= end]
stats = dask.compute(train.mean(axes, dtype="f8"), train.std(axes, dtype="f8"))
mean, std = (torch.tensor(one.values).float()[:, None, None] for one in stats)
loader = torch.utils.data.DataLoader(Windows(train), batch_size=8, shuffle=True, num_workers=2)
valid_loader = torch.utils.data.DataLoader(Windows(valid), batch_size=8)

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
