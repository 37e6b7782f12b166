"""A user's own dataset under `Cached`, in its later epochs, beside torch's loader without one."""

import os
import random
import statistics
import time

import numpy as np
import torch
from torch.utils import data

import torchdata_ext
from benchmarks import harness
from benchmarks.harness import Endless
from benchmarks.workloads import loader
from benchmarks.workloads.base import Workload, loading


class Stage:
    """This dataset gives `load(index)` and the index, with or without the random step."""

    def __init__(self, length, load, transform=None):
        self.length, self.load, self.transform = length, load, transform

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = self.load(index), index
        return self.transform(sample) if self.transform else sample


class CachedStage(Workload):
    """A subclass has `load`, which is cached, and `augment`, which is not.

    Each index has its own crop, so that the sides can be compared.
    """

    length, batch_size, seconds = 512, 16, 1.5

    def __init__(self, folder):
        super().__init__(folder)
        order = torch.randperm(self.length, generator=torch.Generator().manual_seed(0))
        self.batches = [batch.tolist() for batch in order.split(self.batch_size)]

    def load(self, index):
        raise NotImplementedError

    def augment(self, value, choose):
        return value

    def transform(self, sample):
        return self.augment(sample[0], random.Random(sample[1])), sample[1]

    def cached(self, length=None, **options):
        stage = Stage(length or self.length, self.load)
        return torchdata_ext.Cached(stage, transform=self.transform, **options)

    def loader(self, dataset):
        options = {"batch_sampler": self.batches, "num_workers": 2, "persistent_workers": True}
        return torchdata_ext.DataLoader(dataset, **options)

    def epoch(self, loader):
        """Return the samples a second of one epoch."""
        began = time.perf_counter()
        for _ in loader:
            pass
        return self.length / (time.perf_counter() - began)

    def ours(self):
        cached = self.cached()
        with self.loader(cached) as filling:
            self.epoch(filling)
        batches = Endless(self.batches)
        return loading("Cached", torchdata_ext.DataLoader, cached, (2,), batch_sampler=batches)

    def usual(self):
        dataset = Stage(self.length, self.load, self.transform)
        batches = Endless(self.batches)
        return loading("torch", data.DataLoader, dataset, (2,), batch_sampler=batches)

    def experts(self):
        return []

    def remarks(self, chosen):
        return [self.first_epoch(*chosen[1]), self.from_a_cold_disk()]

    def first_epoch(self, usual, workers):
        """Compare with torch on a dataset that is so long that no sample comes twice."""
        size, many = self.batch_size, 1 << 20

        def make(workers):
            batches = (list(range(first, first + size)) for first in range(0, many, size))
            options = {"batch_sampler": batches, "num_workers": workers}
            yield from torchdata_ext.DataLoader(self.cached(many), **options)

        filling = harness.Contender("filling", make)
        ratios = [self.rate(filling, workers, 1) / self.rate(usual, workers, 1) for _ in range(3)]
        return f"the first epoch: {statistics.median(ratios):.2f}× torch"

    def from_a_cold_disk(self):
        folder = self.folder / "cache"
        cached = self.loader(self.cached(path=folder, key=self.title))
        self.epoch(cached)
        (path,) = folder.iterdir()
        rates = []
        with cached, open(path) as file:
            os.fsync(file.fileno())
            for _ in range(3):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                rates.append((self.epoch(cached), self.epoch(cached)))
        cold, warm = map(statistics.median, zip(*rates, strict=True))
        size = path.stat().st_size / self.length
        path.unlink()
        return (
            f"with path=, {size / 1e3:,.0f} kB a sample: "
            f"{cold:,.0f} samples/s from a cold disk, and {warm:,.0f} from memory"
        )


def normalised(image):
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
    return pixels.float().div_(255).sub_(loader.Images.mean).div_(loader.Images.std)


class Images(CachedStage):
    title = "Your dataset: the same under `Cached`, in later epochs"

    def __init__(self, folder):
        super().__init__(folder)
        self.pictures = self.files("images", loader.write_images)

    def load(self, index):
        from PIL import Image

        with Image.open(self.pictures / f"{index % 64}.jpg") as file:
            return file.convert("RGB")

    def augment(self, image, choose):
        from PIL import Image

        width, height = (int(side * choose.uniform(0.4, 1)) for side in image.size)
        left, top = choose.randint(0, image.width - width), choose.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
        image = image.resize((224, 224), Image.BILINEAR)
        if choose.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        return normalised(image)


class Photos(CachedStage):
    title, length, batch_size = "Cached: 3-megapixel JPEG resized, then a random crop", 128, 8

    def __init__(self, folder):
        super().__init__(folder)
        self.pictures = self.files("photos", lambda to: loader.write_images(to, 4, (2000, 1500)))

    def load(self, index):
        from PIL import Image

        with Image.open(self.pictures / f"{index % 4}.jpg") as file:
            return file.convert("RGB").resize((341, 256), Image.BILINEAR)

    def augment(self, image, choose):
        left, top = choose.randint(0, 341 - 224), choose.randint(0, 256 - 224)
        return normalised(image.crop((left, top, left + 224, top + 224)))


def _write_mp3(folder):
    import soundfile
    from scipy.signal import lfilter

    for number in range(8):
        noise = np.random.default_rng(number).normal(0, 0.003, 6 * 48_000)
        soundfile.write(folder / f"{number}.mp3", lfilter([1], [1, -1.6, 0.7], noise), 48_000)


class Mp3(CachedStage):
    title = "Cached: 6 s of MP3 resampled, then a random gain"

    def __init__(self, folder):
        super().__init__(folder)
        self.recordings = self.files("mp3", _write_mp3)

    def load(self, index):
        import soundfile
        import soxr

        audio, rate = soundfile.read(self.recordings / f"{index % 8}.mp3", dtype="float32")
        return torch.from_numpy(soxr.resample(audio, rate, 16_000))

    def augment(self, audio, choose):
        return audio * choose.uniform(0.5, 1)


def _write_volumes(folder):
    for number in range(4):
        steps = np.random.default_rng(number).integers(-8, 9, (128, 128, 128), np.int16)
        np.savez_compressed(folder / f"{number}.npz", volume=steps.cumsum(2, np.int16))


class Volumes(CachedStage):
    title, length, batch_size = "Cached: a compressed 128³ volume, then a random patch", 96, 4

    def __init__(self, folder):
        super().__init__(folder)
        self.volumes = self.files("npz", _write_volumes)

    def load(self, index):
        with np.load(self.volumes / f"{index % 4}.npz") as file:
            return file["volume"]

    def augment(self, volume, choose):
        corner = (choose.randint(0, 64) for _ in range(3))
        return volume[tuple(slice(first, first + 64) for first in corner)].astype(np.float32)


class Tokens(CachedStage):
    title, length, batch_size = "Cached: tokenising to 512", 2048, 32

    def __init__(self, folder):
        super().__init__(folder)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # As it would be after the fork.
        from tokenizers import BertWordPieceTokenizer

        choose = random.Random(0)
        words = ["".join(choose.choices("etaoinshrdlu", k=2 + k % 8)) for k in range(9000)]
        self.texts = [" ".join(choose.choices(words, k=450)) for _ in range(256)]
        self.tokenizer = BertWordPieceTokenizer()
        self.tokenizer.train_from_iterator(self.texts, 8000, show_progress=False)
        self.tokenizer.enable_truncation(512)
        self.tokenizer.enable_padding(length=512)

    def load(self, index):
        return torch.tensor(self.tokenizer.encode(self.texts[index % 256]).ids)
