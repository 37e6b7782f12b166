"""num_workers="auto" beside the best fixed count."""

import statistics
import time
import warnings

from benchmarks.harness import WORKER_COUNTS, Endless, number, parse_arguments
from benchmarks.workloads import loader as workloads
from torchdata_ext import DataLoader

TUNING_SECONDS = 5
# Large batches are slow until their memory has been touched, which would put more workers behind.
WARM_UP = 1.5

# The dataset, the fixed counts to try, and the seconds that a run needs.
ROWS = {
    kind.__name__.lower(): (kind, WORKER_COUNTS, 1.5)
    for kind in (workloads.Tiny, workloads.Large, workloads.Python)
}
ROWS["waiting"] = workloads.Waiting, (4, 8, 16, 32), 2


def rate(loader, warm_up, seconds):
    """Batches per second, after a warm-up.

    Workers finish together, so the count is a multiple of theirs.
    """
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
    dataset, seconds = kind(None), seconds * arguments.stretch
    batches = Endless(dataset.batches)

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
    ratios = {
        side: statistics.median(a / b for a, b in zip(rates["auto"], rates[side], strict=True))
        for side in rates
    }
    print(f"\n{name}, batches/s\n  auto, which chose {chosen}: {medians['auto']}")
    print(f"  {best} workers, the best of {list(counts)}: {medians['batch']}")
    print(f"  the same with torch's seeding: {medians['worker']}, {ratios['worker']:.2f}×")
    print(f"  auto against the best fixed count: {ratios['batch']:.2f}×")


def main():
    arguments = parse_arguments(__doc__, list(ROWS))
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for name in arguments.workloads:
        against_fixed(name, arguments)


if __name__ == "__main__":
    main()
