"""A batch arrives as it was made, and is the caller's for as long as they like."""

import io
import shutil
import subprocess

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from tests import internals
from tests.helpers import assert_same, run_python
from tests.loader.datasets import Numbers
from torchdata_ext import DataLoader


def big(index):
    return torch.full((20_000,), float(index))


def slab_count(pid=None):
    return sum(
        "torchdata_ext.batch" in region.path
        for region in psutil.Process(pid).memory_maps(grouped=False)
    )


class Tagged(torch.Tensor):
    pass


def through_worker(value):
    """The worker is forked, so that the value is pickled only on its way back."""
    options = {
        "collate_fn": lambda sample: sample,
        "num_workers": 1,
        "multiprocessing_context": "fork",
    }
    (result,) = DataLoader([value], None, **options)
    return result


@pytest.mark.parametrize("side", [2, 200])
def test_every_kind_of_value_arrives(side):
    square = torch.rand(side, side)
    frozen = square.numpy().copy()
    frozen.flags.writeable = False
    sent = {
        "dtypes": [
            square.to(dtype)
            for dtype in (torch.bfloat16, torch.bool, torch.uint16, torch.complex64)
        ],
        "layouts": [
            square.T,
            square[::2, 1:],
            square[0].expand(side, side),
            square[:0],
            square[0, 0],
        ],
        "lazy": torch.complex(square, square).conj(),
        "sparse": [square.to_sparse(), square.to_sparse_csr()],
        "subclasses": [
            square.as_subclass(Tagged),
            torch.nn.Parameter(square),
            square.clone().requires_grad_(),
        ],
        "arrays": [
            frozen,
            frozen.T,
            frozen[::2],
            frozen.astype(">f4"),
            np.array(["a", None]),
            np.ma.ones(3),
        ],
        "other": [b"x" * side * 1000, "text", {1, 2}, range(3), None],
    }
    got = through_worker(sent)
    assert_same(got, sent)
    assert got["layouts"][0].stride() == (1, side)
    assert got["arrays"][0].flags.writeable
    assert got["subclasses"][2].requires_grad


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_nested_and_quantised_tensors_arrive():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    quantised = torch.quantize_per_tensor(torch.rand(40_000), 0.1, 0, torch.quint8)
    got = through_worker([nested, quantised])
    assert_same([got[0].unbind(), got[1].dequantize()], [nested.unbind(), quantised.dequantize()])


@pytest.mark.parametrize("shape", [(3,), (9000,)])
def test_mixed_dtypes_and_subclasses_collate_as_in_torch(shape):
    mixed = [
        torch.ones(shape),
        torch.ones(shape, dtype=torch.float64),
        torch.ones(shape, dtype=torch.int32),
    ]
    # Sending a tensor to a worker frees the memory under its views.
    arrays = [one.numpy().copy() for one in mixed]
    for samples in (mixed, arrays, [torch.ones(shape).as_subclass(Tagged)] * 2):
        assert_same(
            *(list(kind(samples, 3, num_workers=1)) for kind in (DataLoader, data.DataLoader))
        )


@pytest.mark.parametrize(
    "keep",
    [
        lambda batch: batch,
        lambda batch: batch.detach()[:, 5:],
        lambda batch: batch.numpy()[0],
        lambda batch: torch.from_dlpack(torch.to_dlpack(batch)),
        lambda batch: torch.empty(0).set_(batch.untyped_storage()),
    ],
)
def test_any_view_keeps_the_batch(keep):
    kept = [keep(batch) for batch in DataLoader(Numbers(40, big), num_workers=2)]
    assert [(float(view.min()), float(view.max())) for view in kept] == [(n, n) for n in range(40)]


def test_autograd_keeps_the_batch():
    weight = torch.ones(20_000, requires_grad=True)
    sum((batch * weight).sum() for batch in DataLoader(Numbers(40, big), num_workers=2)).backward()
    assert weight.grad.unique().tolist() == [sum(range(40))]


def test_slabs_are_reused_and_labels_hold_none():
    addresses, labels, before = set(), [], slab_count()
    for images, label in DataLoader(
        Numbers(400, lambda index: (big(index), index)), 2, num_workers=2
    ):
        addresses.add(images.data_ptr())
        labels.append(label)
    del images
    assert len(addresses) <= 12
    assert slab_count() <= before


def test_saving_a_batch_writes_only_the_batch():
    file = io.BytesIO()
    torch.save(next(iter(DataLoader(Numbers(1, big), num_workers=1))), file)
    assert file.tell() < 85_000


def test_a_dataset_may_cache_what_it_returned():
    cache = {}

    def cached(index):
        if index % 20 not in cache:
            cache[index % 20] = data.default_collate([big(index)])
        return cache[index % 20]

    for index, batch in enumerate(DataLoader(Numbers(80, cached), None, num_workers=1)):
        assert batch.unique().tolist() == [index % 20]
        batch.fill_(-1)


def test_a_dataset_may_reuse_a_buffer(forked):
    buffer = big(0)
    batches = list(DataLoader(Numbers(20, buffer.fill_), None, num_workers=2))
    assert_same(batches, [big(index) for index in range(20)])


def test_kept_batches_can_feed_a_second_loader():
    first = iter(DataLoader(Numbers(60, big), None, num_workers=1))
    kept = [next(first) for _ in range(20)]
    second = iter(DataLoader(kept, None, num_workers=1))
    kept.clear()  # The forked worker still reads them, while the first loader goes on.
    kept += [None] * 20
    for _ in first:
        pass
    assert_same(list(second), [big(index) for index in range(20)])


def test_many_large_arrays_in_one_batch():
    (batch,) = DataLoader(
        Numbers(100, lambda n: np.full(1 << 20, n, "u1")), 100, collate_fn=list, num_workers=1
    )
    assert [int(array[-1]) for array in batch] == list(range(100))
    assert slab_count() < 20


def test_past_the_limit_on_mappings_kept_batches_are_copied(monkeypatch):
    internals.replace(monkeypatch, most_mapped_batches=10)
    kept = list(DataLoader(Numbers(50, big), None, num_workers=1))
    assert_same(kept, [big(index) for index in range(50)])
    assert slab_count() <= 10


KEEP_5000 = """
    import resource, torch
    from tests.loader.datasets import Numbers
    from torchdata_ext import DataLoader

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    kept = list(DataLoader(Numbers(5000, lambda n: torch.full((10_000,), n)), num_workers=2))
    assert (
        all(batch[0, 0] == batch[0, -1] == n for n, batch in enumerate(kept)) and len(kept) == 5000
    )
"""


def test_keeping_5000_batches_under_256_descriptors():
    run_python(KEEP_5000)


@pytest.mark.slow
def test_keeping_400_mb_with_64_mb_of_dev_shm():
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        pytest.skip("can't make a private /dev/shm here")
    run_python(KEEP_5000, prefix=prefix)


@pytest.mark.soak
def test_memory_stays_flat_with_varying_shapes_and_nothing_is_left():
    run_python("""
        import gc, os, psutil, torch
        from tests.loader.datasets import Numbers
        from torchdata_ext import DataLoader

        me = psutil.Process()
        dataset = Numbers(
            100_000, lambda n: torch.ones(n * 7919 % (400_000 if n % 50 == 0 else 12_000))
        )

        def used():
            gc.collect()  # The first one after a fork copies the pages that we share with workers.
            # Without libraries, of which our share moves as other programs come and go.
            lines = [
                line
                for one in [me, *me.children()]
                for line in open(f"/proc/{one.pid}/smaps_rollup")
            ]
            return sum(
                1024 * int(line.split()[1])
                for line in lines
                if line.startswith(("Pss_Anon", "Pss_Shmem"))
            )

        def held():
            slabs = [region for region in me.memory_maps() if "torchdata_ext." in region.path]
            # Other tests run beside us.
            names = [name for name in os.listdir("/dev/shm") if f"_{me.pid:x}_" in name]
            return me.num_fds(), me.children(), slabs, names

        before = held()
        sizes = [
            used()
            for n, _ in enumerate(DataLoader(dataset, None, num_workers=2))
            if n in (20_000, 99_990)
        ]
        assert sizes[1] - sizes[0] < 10e6, sizes
        for persistent in (False, True):
            with DataLoader(
                dataset, None, sampler=range(60), num_workers=2, persistent_workers=persistent
            ) as loader:
                sizes = [
                    used() for epoch in range(60) if sum(1 for _ in loader) and epoch in (19, 59)
                ]
            assert sizes[1] - sizes[0] < 5e6, sizes
        assert held() == before, (held(), before)
    """)
