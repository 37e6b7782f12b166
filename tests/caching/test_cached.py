"""`Cached` gives the dataset's own samples, once each, and refuses what it would get wrong."""

import collections
import copy
import dataclasses
import enum
import fractions
import functools
import io
import multiprocessing
import os
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from tests import internals
from tests.hdf5.files import write
from tests.helpers import START_METHODS, Library, assert_same, draw, run_python, seed_everything
from tests.loader.datasets import Numbers
from tests.speech.corpus import corpus
from torchdata_ext import (
    BucketBatchSampler,
    Cached,
    Column,
    ConcatHDF5Dataset,
    DataError,
    DataLoader,
    LogMel,
    PadCollate,
    SeqbinAudioDataset,
    SpecAugment,
)

Image = Library("PIL.Image")
Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED GREEN")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    corner: tuple
    name: str = "é"


class Marked(torch.Tensor):
    pass


class Counted:
    """All processes count their calls together."""

    def __init__(self, length):
        self.calls = multiprocessing.Array("i", length)

    def __len__(self):
        return len(self.calls)

    def __getitem__(self, index):
        with self.calls.get_lock():
            self.calls[index] += 1
        return torch.arange(5000.0) * index, index


def noisy(sample):
    return sample[0].add_(sum(draw())), sample[1]


def both_reads(sample):
    """Return a sample as it is computed, and as it then comes from the cache."""
    cached = Cached([sample])
    found = [cached[0] for _ in range(4)]
    assert "100%" in repr(cached)
    return found[0], found[-1]


@pytest.mark.parametrize("kind", [DataLoader, data.DataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_identical_and_samples_are_computed_once(kind, workers):
    def epochs(dataset):
        seed_everything(0)
        loader = kind(dataset, 16, shuffle=True, num_workers=workers)
        return [list(loader) for _ in range(3)], draw()

    inner, plain = Counted(400), Counted(400)
    expected = epochs(Numbers(400, lambda index: noisy(plain[index])))
    assert_same(epochs(Cached(inner, transform=noisy)), expected)
    assert min(inner.calls) == 1 and sum(inner.calls) < 450


def values():
    """Return one value of each kind. The fixture cache-1 holds just these."""
    marked = torch.ones(2).as_subclass(Marked)
    marked.size_was = (3, 4)
    pixels = torch.arange(24.0).reshape(2, 3, 4)
    return [
        *(None, True, -(2**70), -0.0, 1e-320, 2j, "", "a\0é\ud83d\ude00", b"", b"\0\xff"),
        *(bytearray(b"a"), Path("a/b"), fractions.Fraction(1, 3), torch.Size([2, 3]), Colour.RED),
        *([], (), {}, [1, 1.0, True, [("list",)]], {1: 2, (3, b"4"): {"5": None}}, {1, "a"}),
        *(frozenset([(1, 2)]), collections.OrderedDict(b=1, a=2), Pair(1, [2]), Box((1, 2.5))),
        *(types.SimpleNamespace(a=[1]), collections.UserDict(a=1), collections.UserList([1])),
        *(np.float16(1.5), np.str_("ab"), np.bool_(True), np.datetime64("2020-01-01"), np.str_("")),
        *(np.array(3), np.empty((0, 2)), np.arange(6, dtype=">i2")[::-2], np.array(["a", "bc"])),
        *(np.array([[1], "a", None], object), np.ones(2, [("a", "u1"), ("b", "f8", 2)])),
        *(np.asfortranarray(pixels), np.broadcast_to(np.arange(3), (2, 3)), pixels[:, ::2]),
        *(torch.tensor(1), torch.empty(0, 3), pixels.permute(2, 0, 1), pixels.bfloat16()),
        *(torch.tensor([1j]).conj(), pixels > 3, torch.tensor([float("nan")]), marked),
    ]


@pytest.mark.parametrize("value", values(), ids=lambda value: type(value).__name__)
def test_values_come_back_equal_and_writable(value):
    for found in both_reads({"value": value}):
        found = found["value"]
        assert_same(found, value)
        if isinstance(value, np.ndarray):
            assert found.flags.writeable and not np.shares_memory(found, value)
        elif isinstance(value, torch.Tensor):
            assert vars(found) == vars(value)
            assert found.stride() == value.clone().stride() or not value.numel()
        elif not isinstance(value, set | frozenset):
            assert repr(found) == repr(value)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *[(mode, "PNG") for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")],
        *[("CMYK", "JPEG"), ("RGB", "JPEG"), ("F", "TIFF"), ("RGB", "TIFF"), ("P", "GIF")],
    ],
)
def test_images_keep_their_mode_palette_and_info(mode, format):
    pixels = np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype=np.uint8)
    image = Image.fromarray(pixels[..., 0] if mode == "I;16" else pixels).convert(mode)
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = 6 if format == "JPEG" else 1
    options = {"transparency": 3} if mode == "P" else {"exif": exif}
    image.save(file, format, dpi=(72, 96), **options)
    cached = Cached(Numbers(1, lambda _: Image.open(io.BytesIO(file.getvalue()))))
    expected = Image.open(file)
    expected.load()
    for _ in range(4):
        found = cached[0]
        assert found == expected.copy() or found.getpalette() == expected.getpalette() is not None
        assert (found.mode, found.info, found.format) == (expected.mode, expected.info, format)
        assert found.convert("RGBA").tobytes() == expected.convert("RGBA").tobytes()
        assert found.getexif().get(274, 1) == exif[274]
        found.paste(0, (0, 0, 5, 5))


@pytest.mark.parametrize("format", ["GIF", "TIFF", "PNG"])
def test_an_image_with_several_frames_is_refused_and_not_cut_to_one(format):
    first, *others = [Image.new("L", (4, 4), shade) for shade in (0, 100, 200)]
    file = io.BytesIO()
    first.save(file, format, save_all=True, append_images=others)
    with pytest.raises(TypeError, match=r"dataset\[0\] is an open image file of 3 frames"):
        Cached([Image.open(file)])[0]
    assert Cached([Image.open(file).convert("L")])[0].tobytes() == first.tobytes()


def test_a_photograph_with_a_preview_is_kept():
    file, photo = io.BytesIO(), Image.new("RGB", (8, 8))
    photo.save(file, "MPO", save_all=True, append_images=[photo.resize((4, 4))])
    assert Cached([Image.open(file)])[0].size == (8, 8)


def test_a_transform_in_place_reaches_neither_the_cache_nor_the_dataset():
    rows = torch.zeros(3, 4)
    for max_bytes in (None, 0):
        cached = Cached(rows, transform=[lambda row: row.add_(1), torch.sum], max_bytes=max_bytes)
        assert [float(sample) for _ in range(3) for sample in cached] == [4] * 9
    assert not rows.any()


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({"a": [0, object()]}, r"dataset\[0\]\['a'\]\[1\] is a object"),
        (torch.ones(2, requires_grad=True), "needs gradients"),
        (torch.ones(2).to_sparse(), "sparse"),
        (np.ma.masked_array([1], [True]), "MaskedArray"),
        (collections.defaultdict(list), "defaultdict"),
    ],
)
def test_what_cannot_be_kept_is_named(value, problem):
    with pytest.raises(TypeError, match=problem):
        Cached([value])[0]


class Flips:
    def __init__(self, chance):
        self.chance = chance

    def __len__(self):
        return 50

    def __getitem__(self, index):
        row = np.arange(4) + index
        if self.chance() < 1e-9:
            row = row[::-1]
        return row


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "chance",
    [
        random.random,
        np.random.rand,
        functools.partial(torch.rand, ()),
        np.random.default_rng(0).random,
        random.Random(0).random,
    ],
)
def test_a_draw_is_refused_with_its_line_even_if_it_seldom_matters(chance, workers):
    cached = Cached(Flips(chance))
    loader = DataLoader(cached, 4, num_workers=workers, on_error="skip")
    line = Flips.__getitem__.__code__.co_firstlineno + 2
    with pytest.raises(RuntimeError, match=rf"test_cached.py:{line} draws.*\n *if self.chance"):
        list(loader)
    assert "Cached: 0%" in repr(cached)


def test_a_generator_that_nobody_can_see_is_refused_by_its_effect():
    cached = Cached(Numbers(50, lambda index: np.random.default_rng().normal(size=3)))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="another sample 0 when it was asked again"):
            cached[0]


@pytest.mark.parametrize("fill", [-9999, -1e9, 9.97e36])
def test_a_fill_value_hides_no_change_in_the_other_numbers(fill):
    inner = Numbers(4, lambda index: np.array([index + 0.5, fill, fill], "f4"))
    cached = Cached(inner)
    assert len(list(cached)) == 4
    inner.function = lambda index: np.array([index + 0.51, fill, fill], "f4")
    with pytest.raises(RuntimeError, match="not what the dataset gives now"):
        cached[0]


def test_a_crop_is_refused_and_so_is_a_batch_transform(tmp_path):
    with pytest.raises(RuntimeError, match="SeqbinAudioDataset draws random numbers"):
        Cached(SeqbinAudioDataset(corpus(tmp_path)[0], crop=10))[0]
    rows = ConcatHDF5Dataset(write(tmp_path / "a.h5", x=[1, 2]), "x", batch_transform=torch.neg)
    with pytest.raises(ValueError, match="batch_transform"):
        Cached(data.Subset(rows, [0]))


def test_draws_on_other_threads_and_rounding_are_no_cause_to_refuse():
    def load(index):
        other.submit(draw).result()
        calls.append(index)
        return torch.ones(3) * (index + 1) * (1 + 2e-7 * (len(calls) % 2))

    calls = []
    cached = Cached(Numbers(100, load))
    # A thread that began and ended within one line would count as that line's own work.
    with ThreadPoolExecutor(1) as other:
        found = [round(float(sample[0])) for _ in range(2) for sample in cached]
    assert found == [*range(1, 101)] * 2


@pytest.mark.filterwarnings("ignore:Samples that load at once")
def test_concurrency_loads_through_the_cache():
    inner = Counted(200)
    loader = DataLoader(Cached(inner, transform=noisy), 20, concurrency=8)
    assert [torch.cat([labels for _, labels in loader]).tolist() for _ in "ab"] == [
        [*range(200)]
    ] * 2
    assert sum(inner.calls) < 300


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_has_changed_is_refused(workers):
    inner = Numbers(20)
    loader = DataLoader(Cached(data.Subset(inner, range(20))), 5, num_workers=workers)
    assert len([*loader, *loader]) == 8
    inner.function = lambda index: index + 100
    with pytest.raises(RuntimeError, match=r"not what the dataset gives now. If you have changed"):
        next(iter(loader))
    rows = [1, 2]
    cached = Cached(rows)
    rows.append(3)
    with pytest.raises(RuntimeError, match="had 2 samples when it was cached, and now has 3"):
        len(cached)


def test_a_full_cache_stops_adding_and_says_so():
    inner = Counted(100)
    cached = Cached(inner, max_bytes=25 * 20_200)
    for _ in range(3):
        assert_same(list(cached), [Counted(100)[index] for index in range(100)])
    assert "Cached: 25% of 100 samples" in repr(cached) and "would take about 2.0 MB" in repr(
        cached
    )
    assert inner.calls[20] <= 2 and inner.calls[60] >= 3


def test_it_leaves_half_of_the_memory_to_others(monkeypatch):
    room = internals.get("room")
    free = [100 << 20]
    internals.replace(monkeypatch, memory_room=lambda: room(free[0], 200 << 20))
    cached = Cached(Numbers(100, lambda index: np.full(1 << 20, index, np.uint8)))
    list(cached)
    assert "Cached: 49%" in repr(cached)
    cached = Cached(cached.dataset)
    free[0] = 45 << 20  # Another cache, or the model, has grown.
    list(cached)
    assert "Cached: 0%" in repr(cached)


def test_a_copy_has_a_cache_of_its_own():
    cached = Cached([1, 2])
    assert list(cached) == [1, 2] and cached[-1] == cached[np.int8(1)] == cached[torch.tensor(1)]
    for other in (copy.deepcopy(cached), pickle.loads(pickle.dumps(cached))):
        other.dataset[0] = 5
        assert list(other) == [5, 2] and list(cached) == [1, 2]


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_fill_one_cache_under_any_start_method(method):
    run_python(f"""
        import collections, torch
        from torchdata_ext import Cached, DataLoader, SharedList

        Item = collections.namedtuple("Item", "number text")
        cached = Cached(SharedList(Item(k, str(k)) for k in range(40)))
        loader = DataLoader(cached, 8, num_workers=2, multiprocessing_context="{method}")
        assert torch.cat([batch.number for batch in loader]).tolist() == list(range(40))
        assert "100%" in repr(cached) and cached[7] == Item(7, "7") and type(cached[8]) is Item
        """)


def test_speech_keeps_its_durations_columns_subsets_and_sums(tmp_path):
    manifest, steps = corpus(tmp_path)[0], [LogMel(), SpecAugment()]
    plain = SeqbinAudioDataset(manifest, transform=steps)
    cached = Cached(SeqbinAudioDataset(manifest), transform=steps)
    found = []
    for dataset in (plain, cached, cached):
        dataset = dataset.subset([3, 0, 1], transform=LogMel()) + dataset
        batches = BucketBatchSampler(dataset.durations, batch_size=3)
        seed_everything(0)
        loaded = list(DataLoader(dataset, batch_sampler=batches, collate_fn=PadCollate()))
        found.append((loaded, dataset.column("text")[:]))
    assert_same(found[1:], [found[0]] * 2)
    assert not hasattr(Cached([1]), "durations") and not hasattr(Cached([1]), "column")


def test_hdf5_keeps_its_lengths_and_sums_must_still_agree(tmp_path):
    def opened(name, kinds):
        columns = {"y/codes": [0, 1], "y/categories": kinds, "x": range(5), "at": [0, 2, 5]}
        keys = Column("x", offsets="at"), "y"
        return ConcatHDF5Dataset(write(tmp_path / name, **columns), keys)

    first, other = Cached(opened("a.h5", [b"a", b"b"])), Cached(opened("b.h5", [b"b", b"c"]))
    assert (first + first).lengths().tolist() == [2, 3, 2, 3]
    with pytest.raises(DataError, match="categories"):
        first + other
    with pytest.raises(DataError, match="categories"):
        list(DataLoader(data.ConcatDataset([first, other]), 2, collate_fn=list))


async def later(self, index):
    return index


@pytest.mark.parametrize(
    ("dataset", "options", "problem"),
    [
        (iter([1]), {}, "needs a dataset with __getitem__ and __len__"),
        (data.ChainDataset([]), {}, "A stream's samples have no index"),
        (type("Async", (Numbers,), {"__getitem__": later})(1), {}, "is async"),
        ([1], {"max_bytes": 1e9}, "whole number of bytes"),
        ([1], {"transform": [3]}, "a function or a list"),
        ([1], {"path": "cache"}, "With path, pass a key"),
        ([1], {"key": "v1"}, "Pass path= too"),
        ([1], {"path": "s3://bucket", "key": "v1"}, "local folder"),
    ],
)
def test_bad_arguments(dataset, options, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=problem):
        Cached(dataset, **options)
    assert not os.listdir()


def test_bad_indices():
    with pytest.raises(IndexError, match="out of range for 1 sample"):
        Cached([1])[-2]
    with pytest.raises(TypeError, match="one integer as an index, not a slice"):
        Cached([1])[:1]


@pytest.mark.slow
def test_a_tokenisers_result():
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "b"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenise = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    for found in both_reads(tokenise("a b a")):
        assert_same(found, tokenise("a b a"))


class Scaled:
    factor = 1

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return index * self.factor


def test_new_records_do_not_vouch_for_those_from_before_an_assignment():
    cached = Cached(Scaled())
    assert cached[1] == 1
    cached.dataset.factor = 2
    assert [cached[2] for _ in range(4)] == [4] * 4
    with pytest.raises(RuntimeError, match="Sample 1 in the cache is not what the dataset gives"):
        cached[1]
