"""The job of examples/segmentation.py, with h5py."""

import glob
import itertools
import sys

import h5py
import numpy as np
import torch

files, scan, output = sys.argv[1:]
torch.manual_seed(0)

places, centres = [], []
for path in sorted(glob.glob(files)):
    with h5py.File(path) as file:
        own = file["label"][16:-15:8, 16:-15:8, 16:-15:8]
    places += [(path, *(8 * np.array(step))) for step in np.ndindex(own.shape)]
    centres.append(own.ravel())


class Patches(torch.utils.data.Dataset):
    def __getitem__(self, index):
        path, z, y, x = places[index]
        box = np.s_[..., z : z + 32, y : y + 32, x : x + 32]
        with h5py.File(path) as file:
            return file["raw"][box].astype("f4"), file["label"][box]


patches = Patches()
is_foreground = np.concatenate(centres) > 0
weights = np.where(is_foreground, 1 / is_foreground.sum(), 1 / (~is_foreground).sum())
sampler = torch.utils.data.WeightedRandomSampler(weights, 40)
loader = torch.utils.data.DataLoader(patches, batch_size=4, sampler=sampler, num_workers=2)

model = torch.nn.Conv3d(len(patches[0][0]), 2, 3, padding=1)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
for epoch in range(3):
    for images, labels in loader:
        loss = torch.nn.functional.cross_entropy(model(images), labels.long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

with h5py.File(scan) as file:
    raw = file["raw"]
    votes = torch.zeros(2, *raw.shape[1:])
    origins = itertools.product(*([*range(0, size - 32, 16), size - 32] for size in raw.shape[1:]))
    for some in torch.tensor(list(origins)).split(4):
        boxes = [np.s_[:, z : z + 32, y : y + 32, x : x + 32] for z, y, x in some.tolist()]
        images = torch.tensor(np.stack([raw[box] for box in boxes])).float()
        for scores, box in zip(model(images).detach().softmax(1), boxes, strict=True):
            votes[box] += scores
with h5py.File(output, "w") as file:
    file["label"] = votes.argmax(0).byte().numpy()
