"""What frameworks ask of a loader and its sampler, where no second rank is needed to see it."""

import inspect
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch

from tests import internals
from tests.hdf5.files import write
from tests.helpers import as_rank, assert_same
from tests.integrations.jobs import COUNT, LENGTHS
from torchdata_ext import (
    BlockShuffleSampler,
    BucketBatchSampler,
    ConcatHDF5Dataset,
    DataLoader,
    DevicePrefetcher,
)
from torchdata_ext.integrations import prepare_loader

pytestmark = pytest.mark.slow


@pytest.fixture
def accelerator():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    yield Accelerator(cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


class Stateful(torch.utils.data.Dataset):
    asked = 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index

    def state_dict(self):
        self.asked += 1
        return {}

    def load_state_dict(self, state):
        pass


def test_a_state_is_worked_out_only_when_it_is_asked_for(accelerator, monkeypatch):
    dataset = Stateful()
    loader = prepare_loader(accelerator, DataLoader(dataset, 4, shuffle=True, num_workers=1))
    batches = iter(loader)
    with monkeypatch.context() as patch:
        internals.replace(patch, encode_state=None, checksum_order=None, check_order_is_plain=None)
        for _ in range(3):
            next(batches)
    assert dataset.asked == 0
    state = loader.state_dict()
    assert dataset.asked == 1 and state["rank 0"][0]["dataset"] == {"state": {}}
    resumed = prepare_loader(accelerator, DataLoader(Stateful(), 4, shuffle=True, num_workers=1))
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert_same(list(resumed), list(batches))


def test_a_failing_state_stops_only_whoever_asks_for_it(accelerator):
    class Failing(Stateful):
        def state_dict(self):
            raise OSError("no state today")

    loader = prepare_loader(accelerator, DataLoader(Failing(), 4))
    assert len(list(loader)) == 10
    with pytest.raises(RuntimeError, match="no state today"):
        loader.state_dict()


def deepspeeds_batch_size(batches):
    from lightning.pytorch.strategies import DeepSpeedStrategy

    source = SimpleNamespace(
        is_defined=lambda: True, dataloader=lambda: DataLoader(range(COUNT), batch_sampler=batches)
    )
    module = SimpleNamespace(trainer=SimpleNamespace(fit_loop=SimpleNamespace(_data_source=source)))
    return DeepSpeedStrategy._auto_select_batch_size(SimpleNamespace(lightning_module=module))


def test_lightnings_deepspeed_strategy_gets_a_batch_size(tmp_path):
    rows = ConcatHDF5Dataset(write(tmp_path / "a.h5", x=range(COUNT)))
    assert deepspeeds_batch_size(BlockShuffleSampler(rows, 50, distributed=True)) == 50
    assert deepspeeds_batch_size(BucketBatchSampler(LENGTHS, batch_size=8, distributed=True)) == 8
    batches = BucketBatchSampler(LENGTHS, max_batch_length=40, distributed=True)
    assert deepspeeds_batch_size(pickle.loads(pickle.dumps(batches))) == round(COUNT / len(batches))


@pytest.mark.parametrize("place", [{}, {"distributed": True}, {"num_replicas": 1, "rank": 0}])
def test_accelerate_gets_no_batch_size_since_it_would_lose_samples(accelerator, place):
    from accelerate.data_loader import BatchSamplerShard

    batches = BucketBatchSampler(LENGTHS, batch_size=8, **place)
    batches.set_epoch(0)
    shares = [BatchSamplerShard(batches, 2, rank) for rank in range(2)]
    assert {index for share in shares for batch in share for index in batch} == set(range(COUNT))
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(COUNT), batch_sampler=batches))
    assert sum(len(accelerator.gather_for_metrics(batch)) for batch in loader) == COUNT


def test_a_prefetcher_shows_a_protocol_just_the_state_that_its_iterable_has():
    """From Python 3.12 on, protocols look members up like this."""
    for iterable, is_stateful in [(DataLoader(range(4)), True), ([], False)]:
        prefetcher = DevicePrefetcher(iterable, "cpu")
        for name in ("state_dict", "load_state_dict"):
            assert (inspect.getattr_static(prefetcher, name, None) is not None) == is_stateful


@pytest.mark.parametrize(
    ("order", "size"),
    [
        ({"batch_size": 6}, 6),
        ({"batch_sampler": BucketBatchSampler([2] * COUNT, max_batch_length=2)}, 1),
    ],
)
def test_deepspeeds_automatic_micro_batch_size_comes_from_the_loader(
    accelerator, monkeypatch, order, size
):
    """This runs Accelerate's own code, up to its call of DeepSpeed."""
    from accelerate import DeepSpeedPlugin
    from accelerate.utils import deepspeed

    def initialize(config_params, **_):
        raise StopIteration(config_params["train_micro_batch_size_per_gpu"])

    plugin, model = DeepSpeedPlugin(zero_stage=2), torch.nn.Linear(1, 1)
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(initialize=initialize))
    for name in ("DummyOptim", "DummyScheduler"):  # Accelerate imports them only beside DeepSpeed.
        monkeypatch.setattr(
            f"accelerate.accelerator.{name}", getattr(deepspeed, name), raising=False
        )
    monkeypatch.setattr(type(accelerator), "deepspeed_plugin", plugin)
    with pytest.raises(ValueError, match="requires you to pass at least one"):
        accelerator._prepare_deepspeed(model)
    prepare_loader(accelerator, DataLoader(range(COUNT), **order))
    with pytest.raises(StopIteration, match=f"^{size}$"):
        accelerator._prepare_deepspeed(model)


def test_a_framework_may_shard_an_unsharded_sampler():
    from accelerate.data_loader import BatchSamplerShard
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    for wrap in (
        lambda one, rank: BatchSamplerShard(one, 2, rank),
        lambda one, _: DistributedSamplerWrapper(one),
    ):
        seen = set()
        for rank in range(2):
            with as_rank(rank):
                batches = BucketBatchSampler(LENGTHS, batch_size=8)
                batches.set_epoch(0)
                seen.update(*wrap(batches, rank))
        assert seen == set(range(COUNT))
