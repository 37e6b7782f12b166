"""Two epochs of each library's data are the same under our loader and torch's."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.helpers import as_rank, assert_same, draw, seed_everything
from tests.loader.faults import Sometimes, raising, sigkill
from torchdata_ext import DataLoader

COUNT = 23

pytestmark = pytest.mark.parametrize(
    "workers",
    [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["inline", "workers", "persistent"],
)


def compare(make, workers, view=lambda batch: batch, before_epoch=lambda loader, epoch: None):
    """`make()` gives fresh arguments for a loader.

    `view` turns a batch into things that we can compare.
    """
    runs = []
    for kind in (data.DataLoader, DataLoader):
        seed_everything(1)
        loader, run = kind(**make(), **workers), []
        for epoch in range(2):
            before_epoch(loader, epoch)
            for step, batch in enumerate(loader):
                assert step < 100, "the epoch doesn't end"
                run.append((type(batch).__name__, view(batch)))
            run.append(draw())
        runs.append(run)
    assert len(runs[0]) > 4 and loader.stats.engine == "full"
    loader.close()
    assert_same(runs[1], runs[0])


def tell_dataset(loader, epoch):
    loader.dataset.set_epoch(epoch)


@pytest.mark.parametrize("form", ["torch", "numpy", None])
@pytest.mark.parametrize("streaming", [False, True])
def test_hugging_face_datasets(workers, streaming, form):
    import datasets

    rows = np.arange(COUNT * 5000, dtype="f4").reshape(COUNT, 5000)[:, : 5000 if form else 3]
    table = datasets.Dataset.from_dict(
        {"x": rows, "label": range(COUNT), "text": [f"t{n}" for n in range(COUNT)]}
    )

    def make():
        if streaming:
            stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=5)
            return {
                "dataset": stream.map(lambda _: {"noise": np.random.rand()}).with_format(form),
                "batch_size": 4,
            }
        return {"dataset": table.with_format(form), "batch_size": 4, "shuffle": True}

    compare(make, workers, before_epoch=tell_dataset if streaming else lambda *_: None)


@pytest.mark.parametrize("shuffle", [False, True])
def test_litdata(workers, shuffle, tmp_path):
    import litdata
    from litdata.streaming import Cache

    cache = Cache(str(tmp_path), chunk_size=4)
    for n in range(COUNT):
        cache[n] = {"x": torch.full((5000,), float(n)), "label": n}
    cache.done()
    cache.merge()
    compare(
        lambda: {
            "dataset": litdata.StreamingDataset(str(tmp_path), shuffle=shuffle),
            "batch_size": 3,
        },
        workers,
    )


@pytest.mark.parametrize("batch_size", [None, 4])
def test_webdataset(workers, batch_size, tmp_path):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=6, verbose=0) as shards:
        for n in range(COUNT):
            shards.write({"__key__": f"s{n}", "x.npy": np.full(5000, n, "f4"), "cls": n})

    def make():
        stream = webdataset.WebDataset(
            str(tmp_path / "{0..3}.tar"), shardshuffle=4, detshuffle=True, seed=1
        )
        stream = stream.compose(webdataset.detshuffle(5, 5)).decode().to_tuple("x.npy", "cls")
        return {"dataset": stream if batch_size else stream.batched(4), "batch_size": batch_size}

    compare(make, workers)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.filterwarnings("ignore:.*private random generator")
def test_monai(workers, cached):
    from monai import data as monai
    from monai import transforms

    volumes = torch.rand(COUNT, 1, 24, 24, 24)

    def make():
        items = [
            {"image": monai.MetaTensor(volume, meta={"case": n}), "label": n}
            for n, volume in enumerate(volumes)
        ]
        steps = [transforms.ScaleIntensityd("image"), transforms.RandFlipd("image", 0.5)]
        steps += [transforms.RandSpatialCropSamplesd("image", (20, 20, 20), 2)]
        pipeline = transforms.Compose(steps).set_random_state(0)
        dataset = (
            monai.CacheDataset(items, pipeline, progress=False)
            if cached
            else monai.Dataset(items, pipeline)
        )
        options = {"collate_fn": monai.list_data_collate, "worker_init_fn": monai.worker_init_fn}
        return {"dataset": dataset, "batch_size": 3, "shuffle": True, **options}

    def view(batch):
        image = batch["image"]
        steps = [[step["class"] for step in steps] for steps in image.applied_operations]
        return (
            type(image),
            image.as_tensor(),
            image.affine,
            image.meta["case"],
            image.is_batch,
            steps,
            batch["label"],
        )

    compare(make, workers, view)


@pytest.mark.parametrize("mixed", [False, True])
def test_pytorch_geometric(workers, mixed):
    from torch_geometric.data import Data, InMemoryDataset
    from torch_geometric.loader.dataloader import Collater

    graphs = [
        Data(x=torch.rand(n + 1, 900), edge_index=torch.randint(n + 1, (2, 7)), y=n)
        for n in range(COUNT)
    ]
    dataset = InMemoryDataset()  # Its graphs are views of a few large tensors.
    dataset.data, dataset.slices = dataset.collate(
        [one.to_heterogeneous() for one in graphs] if mixed else graphs
    )
    options = {
        "dataset": dataset,
        "batch_size": 4,
        "shuffle": True,
        "collate_fn": Collater(dataset),
    }
    compare(
        lambda: options,
        workers,
        lambda batch: (batch.to_dict(), batch[1].to_dict(), batch.num_graphs),
    )


@pytest.mark.parametrize("storage", ["memory", "shared", "memmap"])
def test_tensordict(workers, storage, tmp_path):
    from tensordict import TensorDict

    table = TensorDict(
        {"x": torch.rand(COUNT, 5000), "nested": {"y": torch.arange(COUNT)}}, [COUNT]
    )
    table = {
        "memory": lambda: table,
        "shared": table.share_memory_,
        "memmap": lambda: table.memmap(tmp_path),
    }[storage]()

    def view(batch):
        return batch.batch_size, {
            key: torch.Tensor.as_subclass(t, torch.Tensor) for key, t in batch.items(True, True)
        }

    compare(
        lambda: {
            "dataset": table,
            "batch_size": 4,
            "shuffle": True,
            "collate_fn": lambda batch: batch,
        },
        workers,
        view,
    )


@pytest.mark.parametrize("kind", ["simple", "bucketing", "iterable"])
def test_lhotse(workers, kind, tmp_path):
    import lhotse
    import soundfile
    from lhotse import dataset as parts

    cuts = []
    for n in range(COUNT):
        soundfile.write(
            path := tmp_path / f"{n}.wav",
            np.random.default_rng(n).uniform(-1, 1, 8000 + 500 * n),
            16_000,
        )
        cuts.append(cut := lhotse.Recording.from_file(path).to_cut())
        cut.supervisions = [
            lhotse.SupervisionSegment(f"s{n}", cut.recording_id, 0, cut.duration, text=f"t{n}")
        ]
    lhotse.CutSet(cuts).to_file(tmp_path / "cuts.jsonl.gz")

    def make():
        lazy = lhotse.CutSet.from_file(tmp_path / "cuts.jsonl.gz")
        dataset = parts.K2SpeechRecognitionDataset(
            return_cuts=True, input_strategy=parts.AudioSamples()
        )
        if kind == "simple":
            sampler = parts.SimpleCutSampler(lazy.to_eager(), max_duration=3, shuffle=True)
        else:
            sampler = parts.DynamicBucketingSampler(
                lazy, max_duration=3, num_buckets=2, shuffle=True
            )
        if kind == "iterable":
            return {"dataset": parts.IterableDatasetWrapper(dataset, sampler), "batch_size": None}
        return {"dataset": dataset, "sampler": sampler, "batch_size": None}

    def view(batch):
        return (
            batch["inputs"],
            batch["supervisions"]["text"],
            [cut.id for cut in batch["supervisions"]["cut"]],
        )

    if kind == "iterable" and workers.get("persistent_workers"):
        # Under torch's loader, persistent workers miss the dataset's set_epoch and repeat the first
        # epoch.
        loaders = DataLoader(**make(), **workers), data.DataLoader(**make(), num_workers=2)
        ours, theirs = (
            [one.dataset.set_epoch(n) or list(map(view, one)) for n in range(2)] for one in loaders
        )
        loaders[0].close()
        return assert_same(ours, theirs)
    compare(
        make,
        workers,
        view,
        lambda loader, n: (loader.dataset if kind == "iterable" else loader.sampler).set_epoch(n),
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_ignite(workers, deterministic):
    """Its deterministic engine rebuilds the loader from its attributes, around a sampler of its
    own.
    """
    from ignite import engine

    dataset, runs = data.TensorDataset(torch.rand(COUNT, 3), torch.arange(COUNT)), []
    for kind in (data.DataLoader, DataLoader):
        seed_everything(1)
        runs.append([])
        trainer = (engine.DeterministicEngine if deterministic else engine.Engine)(
            lambda _, b: runs[-1].append(b)
        )
        state = trainer.run(kind(dataset, 4, shuffle=True, **workers), max_epochs=2)
        assert type(state.dataloader) is kind and len(runs[-1]) == 12
    assert state.dataloader.stats.batches == 6
    assert_same(runs[1], runs[0])


@pytest.mark.parametrize("buffer", [None, 5])
@pytest.mark.parametrize("trouble", ["retry", "resume"])
@pytest.mark.filterwarnings("ignore:DataLoader.*loader.failures has the report")
def test_a_hugging_face_stream_loses_nothing_to_a_retry_or_a_resume(workers, trouble, buffer):
    """Its state lacks the shuffle buffer, and is applied again at every later iter()."""
    import datasets

    def make(fault=lambda: None):
        stream = datasets.Dataset.from_dict({"n": range(60)}).to_iterable_dataset(num_shards=4)
        stream = stream.shuffle(seed=0, buffer_size=buffer) if buffer else stream
        return DataLoader(stream.map(lambda row: fault() or row), 3, **workers, on_error="retry")

    def epochs(loader, count):
        with loader:
            return [batch["n"].tolist() for _ in range(count) for batch in loader]

    if trouble == "retry":
        loader = make(Sometimes({25}, sigkill if workers["num_workers"] else raising(OSError())))
        got = epochs(loader, 3)
        assert len(loader.failures) == 1
    else:
        first, second = make(), make()
        batches = iter(first)
        got = [next(batches)["n"].tolist() for _ in range(9)]
        second.load_state_dict(first.state_dict())
        first.close()
        got += epochs(second, 3)
    assert got == epochs(make(), 3)


@pytest.mark.parametrize("buffer", [None, 5])
@pytest.mark.parametrize("steps", [3, None])
def test_a_split_hugging_face_stream_resumes_from_rank_0s_state_and_then_from_its_own(
    workers, buffer, steps
):
    import datasets
    from datasets.distributed import split_dataset_by_node

    def make(rank):
        stream = datasets.Dataset.from_dict({"n": range(96)}).to_iterable_dataset(num_shards=8)
        stream = stream.shuffle(seed=0, buffer_size=buffer) if buffer else stream
        return DataLoader(split_dataset_by_node(stream, rank, 2), 3, **workers)

    def run(loader, epoch, count=None):
        loader.set_epoch(epoch)
        return [batch["n"].tolist() for batch in itertools.islice(loader, count)]

    with as_rank(0), make(0) as loader:
        run(loader, 0, steps)
        state = loader.state_dict()
    with as_rank(1), make(1) as whole, make(1) as first, make(1) as second:
        epoch = int(steps is None)
        expected = [run(whole, number) for number in range(2)][epoch][steps:]
        first.load_state_dict(state)
        seen = run(first, epoch, 2)
        second.load_state_dict(first.state_dict())
        assert seen + run(second, epoch) == expected
