"""num_workers="auto" beside the best fixed count, and the wait for an epoch's first batch."""

import functools
import statistics
import time
import warnings

from benchmarks import loader_workloads as workloads
from benchmarks.harness import WORKER_COUNTS, number, parse_arguments, target
from benchmarks.loader import WORKLOADS, index_batches
from torchdata_ext import DataLoader

TUNING_SECONDS = 5
WARM_UP = 1.5  # Large batches are slow until their memory has been touched, which would put more workers behind.

# The dataset, the fixed counts to try, and the seconds that a run needs.
ROWS = {name: (kind, WORKER_COUNTS, 1.5) for name, (kind, *_) in WORKLOADS.items()}
ROWS["stragglers"] = workloads.Stragglers, (2, 4, 8, 16), 2
ROWS["sleeping"] = workloads.Sleeping, (4, 8, 16), 2


def rate(loader, warm_up, seconds):
    """Batches per second, after a warm-up. Workers finish together, so the count is a multiple of theirs."""
    with loader:
        batches, until = iter(loader), time.perf_counter() + warm_up
        while time.perf_counter() < until:
            next(batches)
        workers = max(loader.stats.num_workers, 1)
        for _ in range(workers):  # Batches that were finished before the clock started don't count.
            next(batches)
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds or count % workers:
            next(batches)
            count += 1
        return count / elapsed


def against_fixed(name, arguments):
    kind, counts, seconds = ROWS[name]
    dataset, seconds = kind(), seconds * arguments.stretch
    batches = index_batches(dataset)

    def make(workers, seeding="batch"):
        return DataLoader(dataset, batch_sampler=batches, num_workers=workers, seeding=seeding)

    best = max(counts, key=lambda count: rate(make(count), WARM_UP, seconds / 2))
    rates, chosen = {"auto": [], "batch": [], "worker": []}, []
    for _ in range(arguments.rounds):
        rates["auto"].append(rate(loader := make("auto"), TUNING_SECONDS, seconds))
        chosen.append(loader.stats.num_workers)
        for seeding in ("batch", "worker"):
            rates[seeding].append(rate(make(best, seeding), WARM_UP, seconds))
    medians = {side: number(statistics.median(found)) for side, found in rates.items()}
    ratios = {side: statistics.median(a / b for a, b in zip(rates["auto"], rates[side], strict=True)) for side in rates}
    print(f"\n{name}, batches/s\n  auto, which chose {chosen}: {medians['auto']}")
    print(f"  {best} workers, the best of {list(counts)}: {medians['batch']}")
    print(f"  the same with torch's seeding: {medians['worker']}, {ratios['worker']:.2f}×")
    target("auto against the best fixed count", ratios["batch"], 0.85)


def first_batch(arguments):
    """The step is twice as long as a batch's load."""
    dataset = workloads.CpuBound(length=8 * 32)
    for workers in (2, "auto"):
        options = {"shuffle": True, "seeding": "batch", "persistent_workers": True}
        with DataLoader(dataset, dataset.batch_size, num_workers=workers, **options) as loader:
            list(loader)
            load, waits = loader.stats.latency, []
            for _ in range(1 + 3 * arguments.rounds):
                began = time.perf_counter()
                for count, _ in enumerate(loader):
                    if not count:
                        waits.append(time.perf_counter() - began)
                    time.sleep(2 * load)
        wait = statistics.median(waits[1:])
        print(f"\nan epoch's first batch, num_workers={workers!r}: {wait * 1e3:.2f} ms, to load it {load * 1e3:.1f} ms")
        target("the load against the wait", load / wait, 10)


def main():
    arguments = parse_arguments(__doc__, [*ROWS, "first-batch"])
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for name in arguments.workloads:
        (first_batch if name == "first-batch" else functools.partial(against_fixed, name))(arguments)


if __name__ == "__main__":
    main()
