"""Host-to-GPU transfer of 77 MB batches. It needs a CUDA device."""

import itertools
import statistics
import time

import torch
from torch.utils import data

from benchmarks.harness import Contender, Endless, compare, parse_arguments
from torchdata_ext import DataLoader, DevicePrefetcher
from torchdata_ext.compose import fetch

SHAPE = (128, 3, 224, 224)
BATCHES = Endless([list(range(SHAPE[0]))])
WORKERS = (4, 8, 12)


class Images:
    def __getitem__(self, index):
        return torch.full(SHAPE[1:], float(index))


class Blank:
    """Batches that cost a worker nothing, so that the bus is the limit."""

    def __getitems__(self, indices):
        return indices

    @staticmethod
    def collate(indices):
        return fetch.empty_tensor(SHAPE, torch.float32)


def arrived(batches):
    for batch in batches:
        torch.cuda.current_stream().synchronize()
        yield batch


def gigabytes(batch):
    return batch.nbytes / 1e9


def normalise(batch):
    return batch.cpu()


def bare_copy(pinned):
    return arrived(pinned.to("cuda", non_blocking=True) for _ in itertools.count())


def ours(dataset, workers, **options):
    return DataLoader(dataset, batch_sampler=BATCHES, num_workers=workers, device="cuda", **options)


def theirs(dataset, workers):
    loader = data.DataLoader(dataset, batch_sampler=BATCHES, num_workers=workers, pin_memory=True)
    return (batch.to("cuda", non_blocking=True) for batch in loader)


def warmed(batches, count=60):
    """Skip the first batches, during which every side allocates and pins the memory that it will
    reuse.
    """
    return arrived(itertools.islice(batches, count, None))


def bandwidth(arguments):
    # Several batches, so that a copy on the host doesn't read from the processor's cache.
    pageable = [torch.ones(SHAPE) for _ in range(8)]
    pinned = pageable[0].pin_memory()
    contenders = [
        Contender(
            "from workers",
            lambda n: warmed(ours(Blank(), n, collate_fn=Blank.collate)),
            [4],
            checked=False,
        ),
        Contender(
            "from pinned, staging=False",
            lambda _: arrived(DevicePrefetcher(itertools.repeat(pinned), "cuda", staging=False)),
            [0],
            normalise=normalise,
        ),
        Contender(
            "from pageable",
            lambda _: arrived(DevicePrefetcher(itertools.cycle(pageable), "cuda")),
            [0],
            normalise=normalise,
        ),
        Contender(
            "plain .to() from pageable",
            lambda _: arrived(batch.to("cuda") for batch in itertools.cycle(pageable)),
            [0],
            normalise=normalise,
        ),
        Contender("bare pinned copy", lambda _: bare_copy(pinned), [0], normalise=normalise),
    ]
    results = compare("bandwidth", contenders, arguments, unit="GB/s", size=gigabytes, seconds=0.5)
    for name in ("from workers", "from pinned, staging=False"):
        print(
            f"  {name}: {results[name].over(results['bare pinned copy']):.0%} of a bare pinned copy"
        )


def overlap(arguments):
    pageable = torch.rand(SHAPE)
    sources = {
        "torchdata_ext, 8 workers": lambda: ours(Images(), 8),
        "torchdata_ext, from pageable": lambda: DevicePrefetcher(
            itertools.repeat(pageable), "cuda"
        ),
        "torch, 8 workers, pin_memory=True": lambda: theirs(Images(), 8),
    }

    def seconds(batches):
        for step, batch in enumerate(itertools.islice(batches, 100)):
            torch.cuda._sleep(50_000_000 if step >= 55 else 0)
            batch[0, 0, 0, 0].item()  # As a loop that logs its loss does.
            if step == 59:
                began = time.perf_counter()
            ended = time.perf_counter()
        return ended - began

    shares, steps = {name: [] for name in sources}, []
    for _ in range(arguments.rounds):
        steps.append(seconds(itertools.repeat(pageable.cuda())))
        for name, source in sources.items():
            shares[name].append(1 - steps[-1] / seconds(source()))
    print(
        "\nshare of the time spent waiting, behind a step of "
        f"{statistics.median(steps) / 40 * 1e3:.0f} ms"
    )
    for name, found in shares.items():
        print(f"  {name:<34}{statistics.median(found):>10.1%}")


def loaders(arguments):
    contenders = [
        Contender(
            "torchdata_ext",
            lambda n: warmed(ours(Images(), n), 5 * n),
            WORKERS,
            normalise=normalise,
        ),
        Contender(
            "torch", lambda n: warmed(theirs(Images(), n), 5 * n), WORKERS, normalise=normalise
        ),
    ]
    compare("loaders", contenders, arguments, unit="GB/s", size=gigabytes)


def small(arguments):
    batch = {f"field{k}": torch.full((64, 8), k) for k in range(20)}

    def one_by_one(_):
        return (
            {key: value.to("cuda", non_blocking=True) for key, value in batch.items()}
            for _ in itertools.count()
        )

    def on_the_host(moved):
        return {key: value.cpu() for key, value in moved.items()}

    contenders = [
        Contender(
            "torchdata_ext",
            lambda _: DevicePrefetcher(itertools.repeat(batch), "cuda"),
            [0],
            normalise=on_the_host,
        ),
        Contender("plain .to() of each", one_by_one, [0], normalise=on_the_host),
    ]
    compare(
        "20 small tensors", contenders, arguments, unit="batches/s", size=lambda _: 1, seconds=0.3
    )


if __name__ == "__main__":
    workloads = {"bandwidth": bandwidth, "overlap": overlap, "loaders": loaders, "small": small}
    parsed = parse_arguments(__doc__, workloads)
    if not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device.")
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} OpenMP threads")
    for workload in parsed.workloads:
        workloads[workload](parsed)
