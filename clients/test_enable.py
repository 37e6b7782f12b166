"""Libraries' own loader classes give the same batches with and without `enable()`."""

import random

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, draw, seed_everything
from torchdata_ext import enable

workers = pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["none", "new", "persistent"],
)


def compare(make, plain):
    """Return the statistics of a loader that gave the same two epochs on both engines."""

    def run():
        seed_everything(0)
        loader = make()
        return [[plain(batch) for batch in loader] for _ in range(2)], draw()

    expected = run()
    with enable() as enabled:
        assert_same(run(), expected)
    assert expected[0][0]
    return enabled.loaders[0].stats


def graphs():
    from torch_geometric.data import Data

    sizes = [random.randrange(3, 9) for _ in range(19)]
    return [
        Data(pos=torch.rand(n, 3), edge_index=torch.randint(n, (2, 2 * n)), y=torch.tensor(n))
        for n in sizes
    ]


@workers
def test_pyg(options):
    from torch_geometric.data import InMemoryDataset
    from torch_geometric.loader import DataLoader
    from torch_geometric.transforms import RandomJitter

    def make():
        dataset = InMemoryDataset(transform=RandomJitter(0.1))
        dataset.data, dataset.slices = dataset.collate(graphs())
        return DataLoader(dataset, 4, shuffle=True, follow_batch=["pos"], **options)

    stats = compare(
        make,
        lambda batch: (
            type(batch),
            batch.to_dict(),
            [one.to_dict() for one in batch.to_data_list()],
        ),
    )
    assert (stats.engine, stats.batches) == ("full", 5)


@workers
def test_a_pyg_loader_that_is_its_own_collate_function(options):
    from torch_geometric.data import Batch
    from torch_geometric.loader import RandomNodeLoader

    def make():
        return RandomNodeLoader(Batch.from_data_list(graphs()), 3, shuffle=True, **options)

    assert compare(make, lambda part: (part.pos, part.edge_index)).engine == "full"


def volumes(kind):
    from monai import data, transforms

    steps = [
        transforms.EnsureChannelFirstd("image", channel_dim="no_channel"),
        transforms.RandSpatialCropSamplesd("image", (20, 20, 20), num_samples=2),
        transforms.RandFlipd("image", prob=0.5),
        transforms.RandGaussianNoised("image", prob=0.5),
    ]
    items = [
        {"image": np.random.rand(24, 24, 24).astype("f4"), "label": number} for number in range(7)
    ]
    extra = {"progress": False} if kind == "CacheDataset" else {}
    return getattr(data, kind)(items, transforms.Compose(steps).set_random_state(0), **extra)


def plain_volumes(batch):
    image = batch["image"]
    return (
        type(image),
        image.as_tensor(),
        image.affine,
        repr(image.applied_operations).count("Rand"),
        batch["label"],
    )


@workers
@pytest.mark.parametrize("kind", ["Dataset", "CacheDataset"])
def test_monai(kind, options):
    from monai.data import DataLoader

    stats = compare(
        lambda: DataLoader(volumes(kind), batch_size=2, shuffle=True, **options), plain_volumes
    )
    assert (stats.engine, stats.batches) == ("full", 4)


def test_monai_thread_loader():
    from monai.data import ThreadDataLoader

    def make():
        return ThreadDataLoader(volumes("Dataset"), batch_size=2, num_workers=2)

    assert compare(make, plain_volumes).engine == "full"


def test_monais_thread_workers_stay_on_torch(monkeypatch):
    from monai.data import ThreadDataLoader

    # Those threads leave theirs behind.
    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_info", None)
    with enable() as enabled:
        loader = ThreadDataLoader(
            list(range(4)), batch_size=2, num_workers=1, use_thread_workers=True
        )
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert "_ProcessThreadContext" in enabled.loaders[0].stats.engine_reason
