"""Other loaders for a user's dataset.

Each maps `load` over batches of indices, on threads or in processes.
"""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.baselines import recipes
from benchmarks.harness import CORES, Contender, installed


@contextlib.contextmanager
def _one_torch_thread():
    """As in torch's workers. A peer's threads would otherwise each start a team."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _torchdata(load, batches, method):
    from torchdata import nodes

    options = {"multiprocessing_context": "fork"} if method == "process" else {}
    mapper = nodes.ParallelMapper(
        nodes.IterableWrapper(batches), load, CORES, method=method, **options
    )
    # Its threads complain when they are stopped in mid-epoch.
    threading.excepthook = lambda _: None
    try:
        with _one_torch_thread():
            yield from nodes.Loader(mapper)
    finally:
        mapper._it._it._shutdown()


def spdl(load, batches, threads):
    from spdl.pipeline import PipelineBuilder

    builder = (
        PipelineBuilder().add_source(batches).pipe(load, concurrency=threads, output_order="input")
    )
    pipeline = builder.add_sink(2).build(num_threads=threads, max_failures=0)
    with _one_torch_thread(), pipeline.auto_stop():
        yield from pipeline.get_iterator()


def _grain(load, batches, workers):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = grain.MapDataset.source(batches).map(load).to_iter_dataset(grain.ReadOptions(0, 0))
    return source.mp_prefetch(
        grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
    )


def peers(load, batches, *, with_grain=False):
    """Grain spawns its workers, which takes seconds, so it is run only where it has a chance."""
    found = []
    if installed("torchdata"):
        found.append(
            Contender(
                "torchdata", functools.partial(_torchdata, load, batches), ["thread", "process"]
            )
        )
    if installed("spdl"):
        found.append(Contender("SPDL", functools.partial(spdl, load, batches), [CORES]))
    if with_grain and installed("grain"):
        found.append(Contender("Grain", functools.partial(_grain, load, batches), [CORES]))
    return found


class Threaded(recipes.OpensLazily):
    """This loads the samples of a batch on threads."""

    def __init__(self, dataset, threads=32):
        self.dataset, self.threads = dataset, threads

    def open(self):
        return ThreadPoolExecutor(self.threads)

    def __getitems__(self, indices):
        return list(self.handles().map(self.dataset.__getitem__, indices))
