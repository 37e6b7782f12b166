"""Open files and private generators, which copies of a dataset would otherwise share."""

import functools
import io
import multiprocessing
import os
import random
import tempfile
import threading
import time
import types
import warnings
import zipfile

import numpy as np
import pytest
import soundfile
import torch
from torch.utils import data

from tests.helpers import assert_same, seed_everything
from tests.loader.datasets import Numbers
from tests.loader.faults import Sometimes, sigkill
from torchdata_ext import DataLoader

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:DataLoader.*loader.failures has the report"),
]
RECORDS = np.arange(24).tobytes()


class Records(Numbers):
    """Two samples meet between their seek and their read, so a shared position always gives wrong
    bytes.
    """

    def __init__(self, file, barrier=None):
        self.length, self.file, self.barrier = 24, file, barrier

    def __getitem__(self, index):
        self.file.seek(8 * index)
        if self.barrier:
            self.barrier.wait(30)
        return int.from_bytes(self.file.read(8), "little")


class Sound(Records):
    def __getitem__(self, index):
        self.file.seek(index)
        self.barrier.wait(30)
        return int(self.file.read(1, "int16")[0])


def flat(loader):
    return torch.cat(list(loader)).tolist()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "records").write_bytes(RECORDS)
    return tmp_path / "records"


@pytest.mark.parametrize(
    "options", [{}, {"on_error": "retry"}, {"persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("mode", ["rb", "a+b", "deleted"])
def test_each_forked_worker_has_its_own_position(path, mode, options, forked):
    with open(path, mode.replace("deleted", "rb"), buffering=0) as file:
        if mode == "deleted":
            path.unlink()
        file.seek(5)
        with DataLoader(
            Records(file, multiprocessing.Barrier(2)), 4, num_workers=2, **options
        ) as loader:
            assert flat(loader) == flat(loader) == list(range(24))
        assert file.tell() == 5


def test_so_it_has_in_a_file_that_a_c_library_opened(tmp_path, forked):
    soundfile.write(tmp_path / "a.wav", np.arange(24, dtype="int16"), 8000)
    with soundfile.SoundFile(tmp_path / "a.wav") as file:
        assert flat(DataLoader(Sound(file, multiprocessing.Barrier(2)), 4, num_workers=2)) == list(
            range(24)
        )


def test_a_worker_starts_at_the_position_that_the_file_had_at_iter(path, forked):
    with open(path, "rb", buffering=0) as file:
        file.seek(16)
        dies = Sometimes({1}, sigkill)
        batches = iter(
            DataLoader(Numbers(1, lambda _: dies() or file.tell()), num_workers=1, on_error="retry")
        )
        file.seek(0)
        assert flat(batches) == [16]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_reading_a_writable_file_is_refused_with_several_workers(on_error, forked):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(RECORDS)
        assert flat(DataLoader(Records(file), 4, num_workers=1)) == list(range(24))
        with pytest.raises(
            RuntimeError, match=r"dataset\.file is a file whose position the workers share"
        ):
            next(iter(DataLoader(Records(file), 4, num_workers=2, on_error=on_error)))


def test_a_writable_file_that_each_worker_opens_again_or_only_logs_to_is_left_alone(path, forked):
    def reopen(_):
        dataset = data.get_worker_info().dataset
        dataset.file.close()
        dataset.file = open(path, "rb")  # noqa: SIM115

    with open(path, "r+b", buffering=0) as file:
        assert flat(DataLoader(Records(file), 4, num_workers=2, worker_init_fn=reopen)) == list(
            range(24)
        )
    with tempfile.TemporaryFile(buffering=0) as log:
        assert (
            flat(DataLoader(Numbers(24, lambda _: log.write(b"x")), 4, num_workers=2)) == [1] * 24
        )
        assert os.fstat(log.fileno()).st_size == 24


class TakesTurns(data.IterableDataset):
    def __init__(self, file):
        self.file, self.lock = file, multiprocessing.Lock()

    def __iter__(self):
        while True:
            with self.lock:
                record = self.file.read(8)
            if not record:
                return
            yield record[0]


def test_a_stream_whose_workers_share_a_position_under_a_lock_keeps_it(path, forked):
    with open(path, "rb", buffering=0) as file:
        assert sorted(flat(DataLoader(TakesTurns(file), 4, num_workers=2))) == list(range(24))


def test_so_does_one_that_uses_the_lock_of_a_shared_value(path, forked):
    class Counted(TakesTurns):
        lock = property(lambda self: self.count.get_lock())

        def __init__(self, file):
            self.file, self.count = file, multiprocessing.Value("i")

    with open(path, "rb", buffering=0) as file:
        assert sorted(flat(DataLoader(Counted(file), 4, num_workers=2))) == list(range(24))


class CountsItsShare(TakesTurns):
    """Its lock guards something else than its file."""

    def __iter__(self):
        for index in range(data.get_worker_info().id, 24, 2):
            self.file.seek(8 * index)
            with self.lock:
                pass
            self.barrier.wait(30)
            yield self.file.read(8)[0]


def test_a_lock_that_guards_something_else_shares_no_position(path, forked):
    with open(path, "rb", buffering=0) as file:
        dataset = CountsItsShare(file)
        dataset.barrier = multiprocessing.Barrier(2)
        assert sorted(flat(DataLoader(dataset, 4, num_workers=2))) == list(range(24))


def test_a_file_that_moves_both_under_a_lock_and_outside_it_is_refused(path, forked):
    class SeeksFirst(TakesTurns):
        def __iter__(self):
            self.file.seek(8)
            return super().__iter__()

    with open(path, "rb", buffering=0) as file, pytest.raises(RuntimeError, match="moved both"):
        next(iter(DataLoader(SeeksFirst(file), 4, num_workers=2)))


def test_objects_that_refuse_questions_stop_nothing(forked):
    class Stateless(random.Random):
        def getstate(self):
            raise NotImplementedError

    class Unsure(io.RawIOBase):
        def readable(self):
            raise NotImplementedError

    dataset = Numbers(4)
    dataset.things = [Stateless(), Unsure()]
    for options in ({"num_workers": 2}, {"seeding": "batch", "concurrency": 2}):
        assert flat(DataLoader(dataset, 2, **options)) == [0, 1, 2, 3]


def test_a_pipe_is_refused_with_several_workers(forked):
    reading, writing = os.pipe()
    os.close(writing)
    with (
        open(reading, "rb") as pipe,
        pytest.raises(RuntimeError, match=r"dataset\.file is an open pipe"),
    ):
        iter(DataLoader(Records(pipe), num_workers=2))


def test_a_pipe_is_refused_when_it_is_read_however_the_code_looks(forked):
    def init(_):
        return data.get_worker_info().dataset

    reading, writing = os.pipe()
    os.write(writing, RECORDS)
    os.close(writing)
    with open(reading, "rb") as pipe:
        unread = Numbers(4, lambda index: pipe.readable() and index)
        assert flat(DataLoader(unread, num_workers=2, worker_init_fn=init))
        read = Numbers(4, lambda _: pipe.read(8)[0])
        with pytest.raises(RuntimeError, match="is an open pipe"):
            next(iter(DataLoader(read, num_workers=2, worker_init_fn=init)))


class OpensOnFirstUse(Records):
    def __getitem__(self, index):
        if not isinstance(self.file, io.IOBase):
            self.file = io.BytesIO(self.file)
        return super().__getitem__(index)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"on_error": "skip"}], ids=str)
def test_threads_that_share_a_file_are_refused(path, options, forked):
    with open(path, "rb") as file:
        for dataset in (Records(file), OpensOnFirstUse(RECORDS)):
            with pytest.raises(
                RuntimeError, match=r"dataset\.file is an open file, and samples that load at once"
            ):
                next(iter(DataLoader(dataset, 4, concurrency=4, **options)))


class Locked(Records):
    lock = threading.Lock()

    def __getitem__(self, index):
        with self.lock:
            return super().__getitem__(index)


class LocksTooLittle(Locked):
    def __getitem__(self, index):
        with self.lock:
            self.file.seek(8 * index)
        time.sleep(0.002)
        return self.file.read(8)[0]


def test_a_lock_that_doesnt_guard_the_file_gives_no_wrong_sample(path):
    with open(path, "rb") as file, pytest.warns(RuntimeWarning, match="one at a time"):
        assert flat(DataLoader(LocksTooLittle(file), 4, concurrency=4)) == list(range(24))


def test_a_threads_lock_doesnt_let_workers_share_a_writable_file(path, forked):
    with open(path, "r+b", buffering=0) as file, pytest.raises(RuntimeError, match="workers share"):
        next(iter(DataLoader(Locked(file), 4, num_workers=2)))


@pytest.mark.filterwarnings("ignore:.*load one at a time")
def test_threads_may_share_a_file_that_is_locked_or_never_moved_and_have_their_own(path, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("records", RECORDS)
    with open(path, "rb") as file, zipfile.ZipFile(tmp_path / "a.zip") as archive:
        file.read(3)
        own = [io.BytesIO(bytes([index])) for index in range(24)]
        for dataset in (
            Numbers(24, lambda index: own[index].read()[0]),
            Numbers(24, lambda index: os.pread(file.fileno(), 1, 8 * index)[0]),
            Numbers(24, lambda index: archive.read("records")[8 * index]),
            Locked(file),
        ):
            assert flat(DataLoader(dataset, 4, concurrency=4)) == list(range(24))


def test_threads_that_reseed_torchs_generator_are_refused():
    with pytest.raises(RuntimeError, match=r"called torch\.manual_seed"):
        list(
            DataLoader(
                Numbers(8, lambda index: torch.manual_seed(index + 12345) and index),
                4,
                concurrency=4,
            )
        )


GENERATORS = {
    "Generator": lambda: np.random.default_rng(0).random,
    "RandomState": lambda: np.random.RandomState(0).rand,
    "RandomState over PCG64": lambda: np.random.RandomState(np.random.PCG64(0)).rand,
    "Random": lambda: random.Random(0).random,
    "torch": lambda: functools.partial(uniform, torch.Generator()),
}
AT_MODULE_LEVEL = np.random.default_rng(0)


def uniform(generator):
    return torch.rand((), generator=generator, dtype=torch.float64).item()


def from_the_module():
    return AT_MODULE_LEVEL.random()


class Noise(Numbers):
    def __getitem__(self, index):
        return self.function()


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self):
        return self.rng.random()


class InItsClass(Numbers):
    rng = random.Random(0)

    def __getitem__(self, index):
        return self.rng.random()


class MadeOnFirstUse(Numbers):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random()


def in_the_last_transform(draw):
    steps = [int] * 40 + [draw]
    return Noise(8, lambda: sum(step() for step in steps))


def in_a_wrapped_sum():
    parts = data.ConcatDataset([Noise(1, random.Random(seed).random) for seed in range(12)])
    return Numbers(8, lambda index: parts[index + 4])


HOLDERS = {
    **{name: lambda make=make: Noise(8, make()) for name, make in GENERATORS.items()},
    "a global": lambda: Numbers(8, lambda _: from_the_module()),
    "a slot": lambda: Noise(8, Slotted()),
    "a class": lambda: InItsClass(8),
    "the last transform": lambda: in_the_last_transform(Slotted()),
    "a long sum": lambda: data.Subset(
        data.ConcatDataset([Noise(1, Slotted()) for _ in range(3000)]), range(2992, 3000)
    ),
    "a wrapped sum": in_a_wrapped_sum,
    "first use": lambda: MadeOnFirstUse(8),
}


@pytest.mark.filterwarnings("error:.*private random generator")
@pytest.mark.parametrize("holder", HOLDERS)
def test_batch_seeding_reseeds_a_private_generator(holder, forked):
    def two_epochs(**options):
        with DataLoader(HOLDERS[holder](), 2, seeding="batch", seed=1, **options) as loader:
            return flat(loader) + flat(loader)

    expected = two_epochs()
    assert len(set(expected)) == 16
    assert (
        two_epochs(num_workers=2)
        == two_epochs(num_workers="auto", persistent_workers=True)
        == expected
    )


def test_generators_that_were_seeded_alike_go_on_drawing_alike(forked):
    image, mask, other = (np.random.default_rng(seed) for seed in (0, 0, 1))
    dataset = Noise(8, lambda: (image.random(), mask.random(), other.random()))
    with DataLoader(dataset, 2, seeding="batch", num_workers=2, persistent_workers=True) as loader:
        for of_image, of_mask, of_other in [*loader, *loader]:
            assert (of_image == of_mask).all() and (of_image != of_other).all()


def test_a_batch_of_a_long_sum_reseeds_only_the_parts_that_it_reads():
    seeded = []

    class Counted(random.Random):
        def seed(self, value):
            seeded.append(value)
            super().seed(value)

    dataset = data.ConcatDataset([Noise(2, Counted(0).random) for _ in range(500)])
    seeded.clear()
    next(iter(DataLoader(dataset, 4, seeding="batch")))
    assert len(seeded) == 2


def test_without_workers_the_generator_is_only_borrowed():
    rng = random.Random(0)
    list(DataLoader(Noise(8, rng.random), 2, seeding="batch"))
    assert rng.random() == random.Random(0).random()


@pytest.mark.filterwarnings("ignore:.*private random generator")
@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_torchs_seeding_keeps_torchs_numbers_through_resumes_and_retries(kind, options, forked):
    def make(loader=DataLoader, fault=int, **more):
        seed_everything(0)
        draw = GENERATORS[kind]()
        return loader(Noise(12, lambda: (draw(), fault())[0]), 2, **options, **more)

    theirs = make(data.DataLoader)
    expected = [*theirs, *theirs]
    del theirs
    for stop in (3, 7):  # The second is past the epoch's end.
        with make() as first, make() as second:
            seen = [batch for _, batch in zip(range(stop), first, strict=False)]
            torch.save(first.state_dict(), file := io.BytesIO())
            second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            while len(seen) < len(expected):
                seen += second
            assert_same(seen, expected)
    with make(
        fault=Sometimes({7}, sigkill if options else lambda: {}[0]), on_error="retry"
    ) as loader:
        assert_same([*loader, *loader], expected)
        assert len(loader.failures) == 1


class OnlyInInit(Numbers):
    def __init__(self):
        super().__init__(2)
        self.rng = random.Random()


class Reseeds(InItsClass):
    def __getitem__(self, index):
        self.rng.seed(index)
        return self.rng.random()


def advice(dataset, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        loader = DataLoader(dataset, **{"num_workers": 1, **options})
        list(loader), list(loader)
    return [warning for warning in caught if "private random generator" in str(warning.message)]


def test_torchs_seeding_warns_once_of_numbers_that_repeat(forked):
    (warning,) = advice(InItsClass(2), worker_init_fn=lambda _: np.random.seed(0))
    assert warning.filename == __file__ and str(warning.message).startswith("dataset.rng is")
    assert not advice(InItsClass(2), num_workers=0)
    assert not advice(
        InItsClass(2), worker_init_fn=lambda worker: data.get_worker_info().dataset.rng.seed(worker)
    )
    for dataset in (
        OnlyInInit(),
        Reseeds(2),
        Noise(2, random.SystemRandom().random),
        Noise(2, np.random.rand),
    ):
        assert not advice(dataset)


def test_the_search_does_not_grow_with_the_data():
    looks = []

    class Item(types.SimpleNamespace):
        def __getattribute__(self, name):
            looks.append(name)
            return super().__getattribute__(name)

    dataset = Numbers(2)
    dataset.items = [Item() for _ in range(100_000)]
    assert flat(DataLoader(dataset, seeding="batch")) == [0, 1]
    assert len(looks) < 500
