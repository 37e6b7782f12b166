"""Batches per second through two workers, beside torch, torchdata, SPDL and Grain."""

import ctypes
import functools
import itertools
import multiprocessing
import statistics
import threading
import time

import torch
from torch.utils import data

from benchmarks import hidden_costs
from benchmarks import loader_workloads as workloads
from benchmarks.harness import Contender, against, compare, installed, parse_arguments, peak_memory, target
from torchdata_ext import DataLoader

# The dataset, our options, the least ratio to torch, and the seconds that a run needs.
WORKLOADS = {
    "tiny": (workloads.Tiny, {}, 9, 0.5),
    "dict": (workloads.Dict, {}, 5, 0.5),
    "large": (workloads.Large, {}, 5, 0.8),
    "cpu": (workloads.CpuBound, {}, 1, 1),
    "stragglers": (workloads.Stragglers, {"seeding": "batch"}, 1.3, 1.5),
}


def index_batches(dataset):
    """The same shuffled batches for everyone, and more than any run needs."""
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    return [batch.tolist() for batch in order.split(dataset.batch_size)[:-1]] * 100


def torchdata_nodes(dataset, batches, method):
    from torchdata import nodes

    options = {"multiprocessing_context": "fork"} if method == "process" else {}
    mapper = nodes.ParallelMapper(nodes.IterableWrapper(batches), workloads.Load(dataset), 2, method=method, **options)
    threading.excepthook = lambda _: None  # Its threads complain when they are stopped in mid-epoch.
    try:
        yield from nodes.Loader(mapper)
    finally:
        mapper._it._it._shutdown()


def spdl(dataset, batches, method):
    from spdl.dataloader import get_pytorch_dataloader
    from spdl.pipeline import PipelineBuilder

    if method == "process":
        context = multiprocessing.get_context("fork")
        yield from get_pytorch_dataloader(
            dataset, None, batch_sampler=batches, num_workers=2, multiprocessing_context=context, in_order=True
        )
        return
    builder = PipelineBuilder().add_source(batches).pipe(workloads.Load(dataset), concurrency=2, output_order="input")
    pipeline = builder.add_sink(4).build(num_threads=2)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


def grain(dataset, batches, method):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    threads = 2 if method == "thread" else 0
    source = grain.MapDataset.source(batches).map(workloads.Load(dataset))
    source = source.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))
    if method == "process":
        source = source.mp_prefetch(grain.MultiprocessingOptions(num_workers=2, per_worker_buffer_size=2))
    return source


def _load_in_place(dataset, batches, counter):
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(-3, 32 << 20)
    ctypes.CDLL(None).mallopt(-1, 256 << 20)
    load = workloads.Load(dataset)
    out = load(batches[0])[0].numpy() if isinstance(dataset, workloads.Large) else None
    for indices in batches:
        if out is None:
            load(indices)
        else:
            for row, index in enumerate(indices):
                out[row] = dataset[index][0].numpy()
        counter.value += 1


def no_transport(dataset, batches, workers):
    """Processes that make batches and hand over nothing. Yields how many they have made since the last look."""
    counters = [multiprocessing.RawValue("q") for _ in range(workers)]
    shares = [(dataset, batches[k::workers], counters[k]) for k in range(workers)]
    processes = [multiprocessing.get_context("fork").Process(target=_load_in_place, args=share) for share in shares]
    for process in processes:
        process.start()
    try:
        before = 0
        while True:
            time.sleep(0.02)
            now = sum(counter.value for counter in counters)
            if now:
                yield now - before
            before = now
    finally:
        for process in processes:
            process.kill()
            process.join()


def count(batch):
    return batch if isinstance(batch, int) else 1


def with_workers(name, arguments):
    kind, options, least, seconds = WORKLOADS[name]
    dataset = kind()
    batches = index_batches(dataset)
    contenders = [
        Contender("torchdata_ext", lambda n: DataLoader(dataset, batch_sampler=batches, num_workers=n, **options), [2]),
        Contender("torch", lambda n: data.DataLoader(dataset, batch_sampler=batches, num_workers=n), [2]),
    ]
    peers = {"torchdata": torchdata_nodes, "spdl": spdl, "grain": grain}
    for module, make in peers.items():
        if installed(arguments, module):
            contenders.append(Contender(module, functools.partial(make, dataset, batches), ["thread", "process"]))
    limit = Contender("limit: no transport", functools.partial(no_transport, dataset, batches), [2], checked=False)
    results = compare(name, [*contenders, limit], arguments, unit="batches/s", size=count, seconds=seconds)
    peaks = [f"{one.name} {peak_memory(one, results[one.name].setting, 0.7) / 1e6:.0f}" for one in contenders]
    print(f"  peak memory, MB: {', '.join(peaks)}")
    against(results, least, "torch")
    against(results, 1, *peers)


def without_workers(arguments):
    dataset = workloads.Tiny()

    def epochs(kind, _):
        return itertools.chain.from_iterable(itertools.repeat(kind(dataset, dataset.batch_size, shuffle=True)))

    kinds = {"torchdata_ext": DataLoader, "torch": data.DataLoader}
    contenders = [Contender(name, functools.partial(epochs, kind), [0]) for name, kind in kinds.items()]
    against(
        compare("tiny, num_workers=0", contenders, arguments, unit="batches/s", size=count, seconds=0.3), 0.9, "torch"
    )


def first_batch(arguments):
    dataset, times = workloads.Tiny(), {DataLoader: [], data.DataLoader: []}
    for _ in range(10 * arguments.rounds):
        for kind, found in times.items():
            began = time.perf_counter()
            batches = iter(kind(dataset, 32, shuffle=True, num_workers=2, multiprocessing_context="fork"))
            next(batches)
            found.append(time.perf_counter() - began)
            del batches
    ours, theirs = map(statistics.median, times.values())
    print(f"\nfirst batch under fork: torchdata_ext {ours * 1e3:.1f} ms, torch {theirs * 1e3:.1f} ms")
    target("against torch", theirs / ours, 1)


def main():
    others = {"first-batch": first_batch, "no-workers": without_workers, **hidden_costs.WORKLOADS}
    arguments = parse_arguments(__doc__, [*others, *WORKLOADS])
    for name in arguments.workloads:
        others.get(name, functools.partial(with_workers, name))(arguments)


if __name__ == "__main__":
    main()
