"""Images per second through a real pipeline: JPEG files, a random resized crop to 224×224, a flip, normalising."""

import functools
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from benchmarks import loader_workloads as workloads
from benchmarks.harness import Contender, against, compare, installed, parse_arguments
from benchmarks.loader import index_batches, no_transport, spdl
from torchdata_ext import DataLoader

SIDE = 224
FILES = 256
MEAN, STD = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
LIMIT = "limit: no transport"
STEP = 8  # The limit counts this many images at a time. Whole batches would be too coarse for a short run.


def write_images(folder):
    """Write pictures of 500×375 with detail at every scale, which makes files of about ImageNet's size."""
    generator, paths = np.random.default_rng(0), [str(Path(folder, f"{number}.jpg")) for number in range(FILES)]
    for path in paths:
        layers = [Image.fromarray(generator.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in (6, 40, 300)]
        pixels = np.mean([layer.resize((500, 375), Image.BICUBIC) for layer in layers], 0)
        Image.fromarray(pixels.astype(np.uint8)).save(path, quality=95)
    return paths


class Images(workloads.Large):
    """The steps of torchvision's ImageNet recipe. Each index has its own crop, so that all loaders can be compared."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        choose = random.Random(index)
        with Image.open(self.paths[index % FILES]) as file:
            image = file.convert("RGB")
        width, height = (int(side * choose.uniform(0.4, 1)) for side in image.size)
        left, top = choose.randint(0, image.width - width), choose.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height)).resize((SIDE, SIDE), Image.BILINEAR)
        if choose.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255).sub_(MEAN).div_(STD), index % FILES


def images(folder, arguments):
    torch.set_num_threads(1)  # As in workers. SPDL's threads would otherwise each start a team.
    paths = write_images(folder)
    dataset = Images(paths)
    batches = index_batches(dataset)
    contenders = [
        Contender("torchdata_ext", lambda n: DataLoader(dataset, batch_sampler=batches, num_workers=n), [2]),
        Contender("torch", lambda n: data.DataLoader(dataset, batch_sampler=batches, num_workers=n), [2]),
    ]
    if installed(arguments, "spdl"):
        contenders.append(Contender("spdl", functools.partial(spdl, dataset, batches), ["thread", "process"]))
    steps = [batch[start : start + STEP] for batch in batches[:1000] for start in range(0, len(batch), STEP)]
    contenders.append(Contender(LIMIT, functools.partial(no_transport, dataset, steps), [2], checked=False))
    mean_bytes = np.mean([Path(path).stat().st_size for path in paths])
    title = f"JPEG files of {mean_bytes / 1e3:.0f} kB to float32[3, {SIDE}, {SIDE}], batch {dataset.batch_size}"
    results = compare(title, contenders, arguments, unit="images/s", size=count, seconds=2.5)
    against(results, 0.9, LIMIT)
    against(results, 1, "torch")
    against(results, 1, "spdl")


def count(batch):
    return batch * STEP if isinstance(batch, int) else len(batch[1])


def main():
    arguments = parse_arguments(__doc__, ["images"])
    with tempfile.TemporaryDirectory(prefix="images-") as folder:
        images(folder, arguments)


if __name__ == "__main__":
    main()
