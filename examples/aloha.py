"""Predict ALOHA's next 20 actions from its joints and its JPEG cameras.

python aloha.py "episodes/episode_*.hdf5"
"""

import sys

import torch
from torch import nn

import torchdata_ext as tx

torch.manual_seed(0)

cameras = [f"observations/images/cam_{name}" for name in ("high", "left_wrist", "right_wrist")]
keys = {
    "images": tx.Column(cameras, stack=0, decode="image"),
    "qpos": tx.Column("observations/qpos", dtype="float32"),
    "actions": tx.Column("action", dtype="float32", window=20, pad=0),
}
episodes = tx.ConcatHDF5Dataset(sys.argv[1], keys)
stats = episodes.column("actions").statistics(keep=0)
mean, std = torch.tensor(stats.mean).float(), torch.tensor(stats.std).float().clamp(min=0.01)
loader = tx.DataLoader(episodes, batch_size=8, shuffle=True, num_workers=2)

eyes = nn.Sequential(nn.Conv2d(9, 16, 8, stride=8), nn.GELU(), nn.AdaptiveAvgPool2d(2))
head = nn.Linear(64 + 14, 20 * 14)
optimizer = torch.optim.AdamW([*eyes.parameters(), *head.parameters()], lr=1e-2)
for epoch in range(3):
    for batch in loader:
        # ALOHA encodes RGB frames with OpenCV, which takes them for BGR.
        pixels = batch["images"].flip(-1).movedim(-1, 2).flatten(1, 2) / 255
        seen = torch.cat([eyes(pixels).flatten(1), (batch["qpos"] - mean) / std], 1)
        errors = head(seen).view(-1, 20, 14) - (batch["actions"] - mean) / std
        loss = errors[batch["actions_mask"]].abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
