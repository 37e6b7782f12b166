"""Our attributes stay out of the way of code that was written for torch's class."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch.utils import data

from tests.helpers import run_python
from tests.loader.datasets import Numbers
from torchdata_ext import DataLoader


def public(loader):
    return {name: value for name, value in vars(loader).items() if name[0] != "_"}


def test_a_loader_has_torchs_attributes_and_the_options_that_it_was_given():
    assert public(DataLoader([1])).keys() == public(data.DataLoader([1])).keys()
    loader = DataLoader([1, 2], on_error="retry", seeding="batch", seed=0)
    list(loader)
    options = {
        name: value
        for name, value in public(loader).items()
        if name not in ("batch_size", "sampler")
    }
    rebuilt = DataLoader(**options)
    assert (rebuilt.on_error, rebuilt.seed, rebuilt.device, rebuilt.max_restarts) == (
        "retry",
        0,
        None,
        100,
    )
    assert (len(list(rebuilt)), rebuilt.failures) == (2, [])


OWN = {
    "seed": 42,
    "stats": (0.5, 0.2),
    "device": "meta",
    "failures": [],
    "on_error": print,
    "_history": [],
    "_meter": 1,
}


@pytest.mark.parametrize("place", ["before", "after", "class", "property"])
def test_a_subclass_has_attributes_of_its_own(place):
    own = copy.deepcopy(OWN)

    def __init__(self):
        for name, value in own.items() if place == "before" else ():
            setattr(self, name, value)
        DataLoader.__init__(self, [1, 2])
        for name, value in own.items() if place == "after" else ():
            setattr(self, name, value)

    members = {
        "class": own,
        "property": {name: property(lambda _, v=value: v) for name, value in own.items()},
    }
    loader = type("Mine", (DataLoader,), {"__init__": __init__, **members.get(place, {})})()
    for one in (loader, copy.copy(loader)):
        assert [(batch.device.type, batch.item()) for batch in one] == [("cpu", 1), ("cpu", 2)]
        assert {name: getattr(one, name) for name in OWN} == OWN


class Mine(DataLoader):
    pass


@pytest.mark.filterwarnings("ignore:DataLoader.*loader.failures has the report")
@pytest.mark.parametrize("kind", [DataLoader, Mine])
def test_assigning_to_an_option_changes_it(kind):
    loader = kind(Numbers(3, lambda index: 2 // index), 3, device="cpu")
    loader.on_error, loader.device = "skip", "meta"
    (batch,) = loader
    assert (
        batch.is_meta
        and batch.shape == (2,)
        and [report.index for report in loader.failures] == [0]
    )


def test_a_plain_loader_takes_a_device_and_a_note_of_its_seed():
    loader = DataLoader([1])
    loader.device, loader.seed = "meta", 42
    assert next(iter(pickle.loads(pickle.dumps(loader)))).is_meta
    loader.on_error = "ignore"
    with pytest.raises(ValueError, match="on_error"):
        iter(loader)


def test_a_subclass_may_choose_the_index_sampler():
    class Backwards(DataLoader):
        _index_sampler = ([1], [0])

    assert torch.cat(list(Backwards([5, 6]))).tolist() == [6, 5]


def test_statistics_say_when_another_iterator_ran():
    class Own(DataLoader):
        def _get_iterator(self):
            return iter([1])

    pipe = DataLoader(data.datapipes.iter.IterableWrapper([1]))
    for loader, reason in ((Own([1]), "Own overrides _get_iterator"), (pipe, "DataPipes run on")):
        assert (
            len(list(loader)) == 1
            and loader.stats.engine == "torch"
            and reason in str(loader.stats)
        )


RENAMED = """
    import importlib.util, pytest, torch
    from torch.utils.data import {module}
    source = open({module}.__file__).read().replace("{name}", "{name}_2")
    exec(compile(source, {module}.__file__, "exec"), vars({module}))
    torch.utils.data.DataLoader = torch.utils.data.dataloader.DataLoader
    torch.utils.data.get_worker_info = torch.utils.data._utils.worker.get_worker_info
    from torchdata_ext import DataLoader
    loader = DataLoader(range(4), 2, num_workers=1)
    with pytest.warns(UserWarning, match="{name}.*torch's own iterator"):
        print([batch.tolist() for batch in loader], loader.stats.engine)
"""


@pytest.mark.parametrize("name", ["_get_iterator", "_IterableDataset_len_called"])
def test_a_torch_that_renames_what_we_override_is_noticed(name):
    assert (
        run_python(RENAMED.format(module="dataloader", name=name)).stdout
        == "[[0, 1], [2, 3]] torch\n"
    )


def test_a_torch_that_stops_calling_what_we_override_is_noticed(monkeypatch):
    monkeypatch.setattr(
        data.DataLoader, "__iter__", lambda self: data.DataLoader._get_iterator(self)
    )
    with pytest.warns(UserWarning, match="didn't call _get_iterator"):
        assert len(list(DataLoader(range(4)))) == 4


def test_a_subclass_may_be_a_dataclass_have_a_mixin_or_pickle_itself():
    class Mixin:
        device, stats = "meta", (0.5, 0.2)

    @dataclasses.dataclass(eq=False)
    class Mixed(DataLoader, Mixin):
        seed: int
        rows: list

        def __post_init__(self):
            super().__init__(self.rows)

        def __getstate__(self):
            return dict(vars(self))

    loader = Mixed(7, [1])
    for one in (loader, copy.copy(loader), copy.deepcopy(loader)):
        assert next(iter(one)).is_cpu and (one.seed, one.device, one.stats) == (
            7,
            "meta",
            (0.5, 0.2),
        )
    with pytest.raises(AttributeError, match="'Mixed' object has no attribute 'other'"):
        _ = loader.other
