"""What we assume about torch's private names."""

import inspect

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils import worker

from torchdata_ext import DataLoader
from torchdata_ext.compat import torch_private
from torchdata_ext.loader import random_state


def test_our_arguments_begin_with_torchs():
    theirs, ours = (
        list(inspect.signature(kind.__init__).parameters.values())
        for kind in (data.DataLoader, DataLoader)
    )
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [
        (p.name, p.kind, p.default) for p in theirs
    ]
    assert {p.kind for p in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


def test_the_fetchers_collate_function_is_found_only_from_a_direct_call():
    class Spy(data.Dataset):
        def __getitems__(self, indices):
            return [torch_private.calling_collate_fn()]

    class Wrapper(data.Dataset):
        def __getitems__(self, indices):
            return Spy().__getitems__(indices)

    for dataset, expected in ((Spy(), tuple), (data.Subset(Spy(), [0]), tuple), (Wrapper(), None)):
        assert list(data.DataLoader(dataset, sampler=[0], collate_fn=tuple)) == [(expected,)]


def test_a_users_collate_rule_turns_the_shortcuts_off(monkeypatch):
    assert torch_private.is_stock_collate(data.default_collate)
    monkeypatch.setitem(
        torch_private.collate_fn_map, torch.Tensor, lambda batch, collate_fn_map: batch
    )
    assert not torch_private.is_stock_collate(data.default_collate)


def test_worker_info(monkeypatch):
    monkeypatch.setattr(worker, "_worker_info", None)
    torch_private.publish_worker_info(1, 2, 3, "dataset")
    info = data.get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "dataset")


def test_numpy_is_seeded_as_in_torchs_workers():
    random_state.seed_worker(2**62 + 5, 3)
    assert np.random.rand() == np.random.RandomState(worker._generate_state(2**62 + 5, 3)).rand()


def test_profiler_flag():
    assert not torch_private.profiler_enabled()
    with torch.profiler.profile():
        assert torch_private.profiler_enabled()
