"""`concurrency=N` and `async def __getitem__`: samples overlap, and the batches are those of
loading in turn.
"""

import asyncio
import contextvars
import gc
import multiprocessing
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.hdf5.files import write
from tests.helpers import assert_same, run_python
from tests.loader.datasets import Stream
from tests.loader.waiting import AsyncMeeting, AsyncSlow, Meeting, Slow, flat
from tests.speech.corpus import corpus
from torchdata_ext import (
    ConcatHDF5Dataset,
    DataLoader,
    PadCollate,
    SeqbinAudioDataset,
    parallel_map,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

both_kinds = pytest.mark.parametrize("kind", [Slow, AsyncSlow])
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.mark.parametrize("method", [None, *multiprocessing.get_all_start_methods()])
def test_just_so_many_samples_run_at_once(method):
    options = {"num_workers": 1, "multiprocessing_context": method} if method else {}
    both = data.ConcatDataset([Meeting(24, 4), AsyncMeeting(24, 4)])
    indices, notes = map(
        torch.cat, zip(*DataLoader(both, 12, concurrency=4, **options), strict=True)
    )
    assert indices.tolist() == [*range(24), *range(24)]
    assert len(notes[:24].unique()) == 4  # The same threads serve each batch.
    assert notes[24:].max() == 4


@pytest.mark.parametrize(("concurrency", "size"), [(None, 64), (1, 1), (100, 100)])
def test_async_samples_overlap_unless_told_not_to(concurrency, size):
    ((indices, running),) = DataLoader(
        AsyncMeeting(2 * size, size), 2 * size, concurrency=concurrency
    )
    assert (indices.tolist(), running.max()) == (list(range(2 * size)), size)


def nested(choose, kinds, depth=0):
    """Return a random tree of torch's wrappers twice: over datasets that wait, and over plain
    lists.
    """
    shape = choose.choice(["subset", "sum"] + ["leaf"] * depth)
    if shape == "leaf":
        start = choose.randrange(1000)
        return choose.choice(kinds)(9, start=start), list(torch.arange(start, start + 9))
    if shape == "sum":
        parts = zip(*(nested(choose, kinds, depth + 2) for _ in range(2)), strict=True)
        return tuple(map(data.ConcatDataset, parts))
    inner = nested(choose, kinds, depth + 2)
    chosen = (
        choose.choices(range(-len(inner[0]), len(inner[0])), k=11)
        if depth
        else range(len(inner[0]))
    )
    return tuple(data.Subset(one, [index % len(one) for index in chosen]) for one in inner)


@pytest.mark.parametrize("seed", range(24))
def test_the_batches_are_torchs_through_any_wrappers(seed):
    choose = random.Random(seed)
    kinds = choose.choice([[Slow], [AsyncSlow], [Slow, AsyncSlow]])
    waiting, plain = nested(choose, kinds)
    if seed % 3 == 0:
        waiting, plain = (
            data.StackDataset(a=waiting, b=waiting),
            data.StackDataset(a=plain, b=plain),
        )
    options = {
        "batch_size": choose.choice([1, 5, 8]),
        "shuffle": True,
        "num_workers": choose.choice([0, 2]),
    }
    torch.manual_seed(seed)
    expected = list(data.DataLoader(plain, **options))
    torch.manual_seed(seed)
    assert_same(list(DataLoader(waiting, **options, concurrency=choose.choice([2, 8]))), expected)


def test_the_members_of_a_stack_overlap():
    for kind in (Meeting, AsyncMeeting):
        (((indices, _), labels),) = DataLoader(
            data.StackDataset(kind(4, 4), range(4)), 4, concurrency=4
        )
        assert indices.tolist() == labels.tolist() == [0, 1, 2, 3]


@with_and_without_workers
def test_other_ways_to_be_async(workers):
    class Wrapped(Slow):
        def __getitem__(self, index):
            return AsyncSlow()[index]

    class Batched(Slow):
        async def __getitems__(self, indices):
            return await asyncio.gather(*(AsyncSlow()[index] for index in indices))

    assert flat(DataLoader(Wrapped(), 8, num_workers=workers)) == list(range(16))
    assert flat(DataLoader(data.Subset(Batched(), range(9)), 8, num_workers=workers)) == list(
        range(9)
    )
    assert list(map(int, DataLoader(AsyncSlow(4), None, num_workers=workers))) == list(range(4))
    assert list(
        map(int, parallel_map(AsyncSlow().__getitem__, range(4), num_workers=workers))
    ) == list(range(4))


@with_and_without_workers
def test_a_running_event_loop_is_no_obstacle(workers):
    dataset = AsyncMeeting(8, 4)

    async def cell():
        return [batch[0].tolist() for batch in DataLoader(dataset, 4, num_workers=workers)]

    assert asyncio.run(cell()) == asyncio.run(cell()) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_connection_lasts_across_epochs_loaders_and_forks():
    class Connected(Slow):
        streams = None

        async def __getitem__(self, index):
            if self.streams is None:
                self.server = await asyncio.start_server(echo, "127.0.0.1", 0)
                self.streams = await asyncio.open_connection(*self.server.sockets[0].getsockname())
            self.streams[1].write(b"%d\n" % index)
            answer = int(await asyncio.wait_for(self.streams[0].readline(), 30))
            if index < 0:
                self.streams[1].close()
                self.server.close()
                await asyncio.wait_for(done.wait(), 30)
            return answer

    async def echo(reader, writer):
        while line := await reader.readline():
            writer.write(line)
        writer.close()
        done.set()

    dataset, done = Connected(4), asyncio.Event()
    assert flat(DataLoader(dataset, 2, concurrency=1)) == [0, 1, 2, 3]
    assert flat(DataLoader(AsyncSlow(4), 2, num_workers=1)) == [0, 1, 2, 3]
    assert flat(DataLoader(dataset, sampler=[3, -1])) == [3, -1]


@both_kinds
@with_and_without_workers
@pytest.mark.parametrize(
    "draw", [lambda: random.random(), lambda: np.random.rand(), lambda: torch.rand(1)]
)
def test_drawing_from_a_global_stream_warns_once(kind, workers, draw):
    loader = DataLoader(kind(bad=range(16), fault=draw), 4, num_workers=workers, concurrency=4)
    with pytest.warns(RuntimeWarning, match="global random streams") as caught:
        assert flat(loader) == flat(loader) == list(range(16))
    assert [one.filename for one in caught if one.category is RuntimeWarning] == [
        flat.__code__.co_filename
    ]


@both_kinds
def test_draws_in_turn_are_repeatable_and_quiet(kind):
    def run(dataset, **options):
        torch.manual_seed(0)
        return list(
            DataLoader(
                dataset, 4, True, collate_fn=lambda batch: torch.rand(1) + batch[0], **options
            )
        )

    assert_same(run(kind(), concurrency=4), run(Slow()))
    drawing = {"bad": range(16), "fault": lambda: torch.rand(1)}
    assert_same(run(kind(**drawing), concurrency=1), run(Slow(**drawing)))


@both_kinds
def test_resuming_counts_what_was_delivered(kind):
    loader, resumed = (DataLoader(kind(), 4, True, num_workers=2, concurrency=4) for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(batches)


def test_an_iterable_dataset_is_refused():
    with pytest.raises(ValueError, match="map-style"):
        DataLoader(Stream(), 4, concurrency=2)


@with_and_without_workers
def test_where_nothing_can_overlap_it_says_why(workers, tmp_path):
    class Whole(Slow):
        def __getitems__(self, indices):
            return [-index for index in indices]

    write(tmp_path / "a.h5", x=range(4))
    for dataset, size, expected, reason in [
        (data.Subset(Whole(), range(4)), 2, [0, -1, -2, -3], "__getitems__ = None"),
        (ConcatHDF5Dataset(tmp_path / "a.h5", "x"), 2, [0, 1, 2, 3], "whole batch at once"),
        ([[0], [1]], None, [0, 1], "batch_size is None"),
    ]:
        with pytest.warns(RuntimeWarning, match=f"concurrency=4 has no effect.*{reason}") as caught:
            assert flat(DataLoader(dataset, size, num_workers=workers, concurrency=4)) == expected
        assert sum(one.category is RuntimeWarning for one in caught) == 1


@pytest.mark.parametrize("kind", [Meeting, AsyncMeeting])
def test_our_datasets_in_a_sum_still_get_their_share_whole(kind, tmp_path):
    write(tmp_path / "a.h5", x=range(4))
    ours = ConcatHDF5Dataset(
        tmp_path / "a.h5", ("x", "x"), batch_transform=lambda b: (b[0] + 10 * len(b[0]), b[1])
    )
    loader = DataLoader(
        ours + kind(3, 3), batch_sampler=[[4, 1, 5, 3, 6]], concurrency=3, collate_fn=list
    )
    assert [int(sample[0]) for sample in next(iter(loader))] == [0, 21, 1, 23, 2]


def test_a_subclass_of_our_speech_dataset_loads_on_threads(tmp_path):
    class Own(SeqbinAudioDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)

    dataset = Own(corpus(tmp_path)[0])
    options = {"batch_sampler": [list(range(len(dataset))) * 8] * 4, "collate_fn": PadCollate()}
    assert_same(
        list(DataLoader(dataset, concurrency=8, **options)), list(DataLoader(dataset, **options))
    )


def test_threads_have_the_callers_settings_and_end_with_the_epoch():
    setting = contextvars.ContextVar("setting", default=0)

    class Asking(Slow):
        def __getitem__(self, index):
            return setting.get(), torch.is_grad_enabled(), threading.current_thread()

    setting.set(7)
    with torch.no_grad():
        (batch,) = DataLoader(Asking(4), 4, concurrency=4, collate_fn=list)
    assert {sample[:2] for sample in batch} == {(7, False)}
    for *_, thread in batch:
        thread.join(30)
        assert not thread.is_alive()


def test_samples_that_never_began_leave_no_warning():
    loader = DataLoader(AsyncSlow(bad={0}, fault=lambda: 1 / 0), 16, concurrency=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(ZeroDivisionError):
            list(loader)
        gc.collect()
    assert not [one for one in caught if "never awaited" in str(one.message)]


def test_ctrl_c_ends_the_wait_and_the_process():
    done = run_python("""
        import asyncio, os, signal, time
        from tests.loader.waiting import AsyncSlow, AsyncStuck, Slow, flat, sleep_for_ever
        from torchdata_ext import DataLoader

        def interrupted(dataset):
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            try:
                list(DataLoader(dataset, 8, concurrency=4))
            except KeyboardInterrupt:
                print(flat(DataLoader(AsyncSlow(3), 3)))

        async def cell():
            interrupted(AsyncStuck(bad={1}))

        interrupted(Slow(bad={1}, fault=sleep_for_ever))
        interrupted(AsyncStuck(bad={1}))
        interrupted(AsyncSlow(bad={1}, fault=sleep_for_ever))
        asyncio.run(cell())
    """)
    assert (done.stdout.splitlines(), done.stderr) == (["[0, 1, 2]"] * 4, "")
