"""The job of examples/aloha.py, with h5py and Pillow."""

import glob
import io
import sys

import h5py
import numpy as np
import torch
from PIL import Image
from torch import nn

torch.manual_seed(0)

cameras = [f"observations/images/cam_{name}" for name in ("high", "left_wrist", "right_wrist")]
paths = sorted(glob.glob(sys.argv[1]))
actions = [h5py.File(path)["action"][:].astype("f4") for path in paths]
starts = [(episode, row) for episode, own in enumerate(actions) for row in range(len(own))]


class Episodes(torch.utils.data.Dataset):
    def __len__(self):
        return len(starts)

    def __getitem__(self, index):
        episode, row = starts[index]
        with h5py.File(paths[episode]) as file:
            images = np.stack([Image.open(io.BytesIO(file[name][row])) for name in cameras])
            qpos = file["observations/qpos"][row].astype("f4")
        ahead = actions[episode][row : row + 20]
        padded, mask = np.pad(ahead, [(0, 20 - len(ahead)), (0, 0)]), np.arange(20) < len(ahead)
        return {"images": images, "qpos": qpos, "actions": padded, "actions_mask": mask}


every = torch.tensor(np.concatenate(actions))
mean, std = every.mean(0), every.std(0, correction=0).clamp(min=0.01)
loader = torch.utils.data.DataLoader(Episodes(), batch_size=8, shuffle=True, num_workers=2)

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
