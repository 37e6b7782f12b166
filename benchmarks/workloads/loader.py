"""A user's own dataset, which has only `__getitem__`, with just the import changed."""

import random
import time

import numpy as np
import torch
from torch.utils import data

import torchdata_ext
from benchmarks.baselines import loaders
from benchmarks.harness import CORES, Endless
from benchmarks.workloads.base import Workload, loading

LENGTH = 100_000


class OwnDataset(Workload):
    """A subclass is the dataset too."""

    batch_size = 32
    collate = staticmethod(data.default_collate)

    def __init__(self, folder):
        super().__init__(folder)
        self.rows = torch.rand(1000, 64, generator=torch.Generator().manual_seed(0))
        order = torch.randperm(LENGTH, generator=torch.Generator().manual_seed(0))
        self.batches = [batch.tolist() for batch in order.split(self.batch_size)[:-1]]

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.rows[index % 1000], index

    def _loading(self, name, kind, dataset=None, **options):
        batches = Endless(self.batches)
        return loading(
            name, kind, dataset or self, batch_sampler=batches, collate_fn=self.collate, **options
        )

    def ours(self):
        return self._loading("torchdata_ext", torchdata_ext.DataLoader)

    def usual(self):
        return self._loading("torch", data.DataLoader)

    def experts(self):
        return loaders.peers(self.load, self.batches * 100)

    def load(self, indices):
        return self.collate([self[index] for index in indices])


class Tiny(OwnDataset):
    title = "Your dataset: tiny samples"


class Large(OwnDataset):
    title, batch_size = "Your dataset: 600 kB samples that cost nothing to make", 64

    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(index)), index


class Python(OwnDataset):
    title = "Your dataset: 1 ms of Python a sample"

    def __getitem__(self, index):
        total = 0
        for step in range(25_000):
            total += step
        return super().__getitem__(index)

    def experts(self):
        return loaders.peers(self.load, self.batches * 100, with_grain=True)


class Lists(OwnDataset):
    title, collate = "Your dataset: lists of 2,048 numbers, not collated", list

    def __init__(self, folder):
        super().__init__(folder)
        self.lists = [list(range(first, first + 2048)) for first in range(256)]

    def __getitem__(self, index):
        return self.lists[index % 256]

    def size(self, batch):
        return len(batch)

    def experts(self):
        return []  # Any hand-over costs more than these samples do.


class MelInNumPy(OwnDataset):
    """Under torch's loader, each worker's matrix product starts a thread for every core."""

    title = "Your dataset: a mel filter bank in NumPy"

    def __init__(self, folder):
        super().__init__(folder)
        generator = np.random.default_rng(0)
        self.frames, self.filters = generator.random((500, 400)), generator.random((201, 80))

    def __getitem__(self, index):
        power = np.abs(np.fft.rfft(self.frames)) ** 2
        return np.log(power @ self.filters).astype(np.float32), index

    def experts(self):
        return []


class Waiting(OwnDataset):
    title, seconds = "Your dataset: each sample waits 20 ms", 2.0

    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)

    def ours(self):
        return self._loading(
            "torchdata_ext, concurrency=32", torchdata_ext.DataLoader, concurrency=32, **self._few
        )

    def usual(self):
        return self._loading("torch", data.DataLoader, settings=(16, 32))

    def experts(self):
        return [
            self._loading(
                "32 threads in `__getitems__`", data.DataLoader, loaders.Threaded(self), **self._few
            )
        ]

    @property
    def _few(self):
        return {"settings": (CORES, 2 * CORES, 4 * CORES)}


def write_images(folder, count=64, size=(500, 375)):
    """Write pictures with detail at every scale, which makes files of about ImageNet's size."""
    from PIL import Image

    generator = np.random.default_rng(0)
    for number in range(count):
        layers = [
            Image.fromarray(generator.integers(256, size=(n, n, 3), dtype=np.uint8))
            for n in (6, 40, size[0] * 3 // 5)
        ]
        pixels = np.mean([layer.resize(size, Image.BICUBIC) for layer in layers], 0)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg", quality=95)


class Images(OwnDataset):
    """The steps of torchvision's ImageNet recipe.

    Each index has its own crop, so that all loaders can be compared.
    """

    title, count, seconds = "Your dataset: ImageNet's recipe from JPEG", 64, 1.5
    mean, std = (
        torch.tensor(values)[:, None, None]
        for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    )

    def __init__(self, folder):
        super().__init__(folder)
        self.pictures = self.files("images", write_images)

    def __getitem__(self, index):
        from PIL import Image

        choose = random.Random(index)
        with Image.open(self.pictures / f"{index % self.count}.jpg") as file:
            image = file.convert("RGB")
        width, height = (int(side * choose.uniform(0.4, 1)) for side in image.size)
        left, top = choose.randint(0, image.width - width), choose.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height)).resize(
            (224, 224), Image.BILINEAR
        )
        if choose.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255).sub_(self.mean).div_(self.std), index
