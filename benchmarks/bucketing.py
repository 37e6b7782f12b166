"""Padding, randomness and planning time of BucketBatchSampler, beside lhotse, at 200 s a batch."""

import itertools
import os
import statistics
import time
import tracemalloc
import warnings

import numpy as np

from benchmarks.harness import installed, parse_arguments
from torchdata_ext import BucketBatchSampler, Mix
from torchdata_ext.batching.steps import padded_sizes, per_batch

BUDGET = 200


def ours(lengths):
    def plan(epoch):
        sampler = BucketBatchSampler(lengths, max_batch_length=BUDGET)
        sampler.set_epoch(epoch)
        return list(sampler)

    return plan


def lhotse(lengths):
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet([MonoCut(str(k), 0, length, 0) for k, length in enumerate(lengths.tolist())])

    def plan(epoch):
        with warnings.catch_warnings(action="ignore"):
            sampler = DynamicBucketingSampler(
                cuts, max_duration=BUDGET, num_buckets=30, shuffle=True
            )
            sampler.set_epoch(epoch)
            return [[int(cut.id) for cut in batch] for batch in sampler]

    return plan


def mates(batches):
    return {pair for batch in batches for pair in itertools.combinations(sorted(batch), 2)}


def judge(title, lengths):
    planners = {"torchdata_ext": ours(lengths)} | (
        {"lhotse": lhotse(lengths)} if installed("lhotse") else {}
    )
    epochs, seconds, padding = {name: [] for name in planners}, {name: [] for name in planners}, {}
    for epoch, name in itertools.product(range(3), planners):
        began = time.perf_counter()
        epochs[name].append(planners[name](epoch))
        seconds[name].append(time.perf_counter() - began)
    print(
        f"\n{title}\n  "
        f"{'':<16}{'padding':>9}{'meet again':>12}{'batches':>9}{'largest':>9}{'planning':>11}"
    )
    for name, (first, second, _) in epochs.items():
        assert sorted(itertools.chain(*first)) == list(range(len(lengths)))
        sizes = [len(batch) * lengths[batch].max() for batch in first]
        padding[name], again = (
            1 - lengths.sum() / sum(sizes),
            len(mates(first) & mates(second)) / len(mates(first)),
        )
        seconds[name], shares = (
            statistics.median(seconds[name]),
            f"{padding[name]:>9.2%}{again:>12.2%}",
        )
        print(f"  {name:<16}{shares}{len(first):>9,}{max(sizes):>7.0f} s{seconds[name]:>9.3f} s")


def librispeech_durations():
    folder = os.environ.get("LIBRISPEECH_DURATIONS")
    if not folder:
        return print(
            "(set LIBRISPEECH_DURATIONS to a folder of text files with one duration a line)"
        )
    return np.concatenate(
        [np.loadtxt(os.path.join(folder, name)) for name in sorted(os.listdir(folder))]
    )


def librispeech(arguments):
    if (lengths := librispeech_durations()) is not None:
        judge("LibriSpeech", lengths)
        judge("LibriSpeech, repeated ten times", np.tile(lengths, 10))


def others(arguments):
    random, count = np.random.default_rng(0), 80_000
    judge("uniform, 1-20 s", random.uniform(1, 20, count))
    judge("log-normal, to 60 s", random.lognormal(1.5, 0.7, count).clip(0.3, 60))
    judge("two peaks", np.abs(random.normal(random.choice([3, 15], count), 1)) + 0.1)


def judge_two_lengths(title, seconds):
    """Speaking rates are log-normal around 4 tokens a second, with a deviation of 20%."""
    tokens = np.ceil(seconds * np.random.default_rng(1).lognormal(np.log(4), 0.2, len(seconds)))
    both = np.stack([seconds, tokens], axis=1)
    print(
        f"\n{title}\n  "
        f"{'bucketed by':<20}{'audio padding':>15}{'token padding':>15}"
        f"{'meet again':>12}{'batches':>9}"
    )
    for name, lengths in (("seconds", seconds), ("seconds and tokens", both)):
        first, second = map(ours(lengths), range(2))
        assert sorted(itertools.chain(*first)) == list(range(len(seconds)))
        paddings = 1 - both.sum(axis=0) / sum(
            len(batch) * both[batch].max(axis=0) for batch in first
        )
        again = len(mates(first) & mates(second)) / len(mates(first))
        print(f"  {name:<20}{paddings[0]:>15.2%}{paddings[1]:>15.2%}{again:>12.2%}{len(first):>9,}")


def two_lengths(arguments):
    if (seconds := librispeech_durations()) is not None:
        judge_two_lengths("LibriSpeech, repeated ten times, with tokens", np.tile(seconds, 10))
    random, count = np.random.default_rng(0), 80_000
    judge_two_lengths("uniform, 1-20 s, with tokens", random.uniform(1, 20, count))
    judge_two_lengths(
        "log-normal, to 60 s, with tokens", random.lognormal(1.5, 0.7, count).clip(0.3, 60)
    )


def mixing(arguments):
    """The time runs from the labels to the first batch. The groups' sizes follow Zipf's law."""
    random, sizes = np.random.default_rng(0), 1 / np.arange(1, 101)
    lengths, groups = random.uniform(1, 20, 10**7), random.choice(100, 10**7, p=sizes / sizes.sum())
    names = np.array([f"corpus{number}" for number in range(100)])
    print("\n10 million items in 100 groups")
    for kind, labels in (("numbers", groups), ("strings", names[groups])):
        times = []
        for epoch in range(arguments.rounds):
            began = time.perf_counter()
            sampler = BucketBatchSampler(
                lengths, max_batch_length=BUDGET, mix=Mix(labels, exponent=0.5)
            )
            built = time.perf_counter()
            sampler.set_epoch(1000 * epoch)
            next(iter(sampler))
            times.append((built - began, time.perf_counter() - built))
        building, planning = np.median(times, axis=0)
        print(f"  labelled by {kind}: {building:.2f} s to build, {planning:.2f} s for each epoch")
    drawn, roots = sampler._core.whole_plan(0, 1).order, np.sqrt(np.bincount(groups, lengths))
    shares = np.bincount(groups[drawn], lengths[drawn]) / lengths[drawn].sum()
    print(
        f"  Every group's share is within {np.abs(shares * roots.sum() / roots - 1).max():.4%} of "
        "its weight."
    )


def packing(arguments):
    """A sampler is built once, and plans each epoch before its first row."""
    random, count = np.random.default_rng(0), 10**6
    tokens = random.lognormal(6, 1, count).clip(1, 4096).astype(np.int64)
    languages = Mix(random.choice(4, count, p=[0.85, 0.1, 0.04, 0.01]), exponent=0.5)
    mostly_14 = np.where(
        random.random(count) < 0.8, random.normal(14.3, 1.3, count), random.uniform(1.5, 12, count)
    )
    cases = {
        "tokens in rows of 4,096": (tokens, 4096, None),
        "the same, mixed": (tokens, 4096, languages),
        "1-20 s in rows of 30 s": (random.uniform(1, 20, count), 30, None),
        "mostly 14 s in 50 s": (mostly_14, 50, None),
    }
    if (seconds := librispeech_durations()) is not None:
        seconds = random.choice(seconds[seconds <= 30], count)
        cases["LibriSpeech in 30 s"] = (seconds, 30, None)
        cases["LibriSpeech in 200 s"] = (seconds, 200, None)
    print(
        f"\nPacking a million samples (target: 2 s an epoch, and rows 97% full)\n  {'':<26}"
        f"{'rows':>9}{'full':>9}{'meet again':>12}{'building':>11}{'an epoch':>11}"
    )
    for name, (lengths, budget, mix) in cases.items():
        began = time.perf_counter()
        sampler = BucketBatchSampler(lengths, max_batch_length=budget, pack=True, mix=mix)
        building, times, plans = time.perf_counter() - began, [], []
        for epoch in range(3):
            began = time.perf_counter()
            plans.append(sampler._core.whole_plan(epoch, 1))
            times.append(time.perf_counter() - began)
        sums = per_batch(np.add, lengths, plans[0])
        assert sums.max() <= budget and {len(plan.starts) for plan in plans} == {len(sampler)}
        assert mix or np.array_equal(np.sort(plans[0].order), np.arange(count))
        first, second = map(pairs_in, plans[:2])
        again = np.isin(first, second).mean()
        print(
            f"  {name:<26}{len(sampler):>9,}{sums.mean() / budget:>9.2%}{again:>12.4%}"
            f"{building:>9.2f} s{statistics.median(times):>9.2f} s"
        )


def pairs_in(plan, samples=100_000):
    """Return a number for each pair of batch-mates among the dataset's first samples."""
    by_start = np.argsort(plan.starts)
    rows = np.repeat(by_start, (plan.stops - plan.starts)[by_start])
    kept = plan.order < samples
    order, rows, pairs = plan.order[kept].astype(np.int64), rows[kept], []
    for gap in range(1, np.bincount(rows).max()):
        same = rows[gap:] == rows[:-gap]
        one, other = order[gap:][same], order[:-gap][same]
        pairs.append(np.minimum(one, other) * samples + np.maximum(one, other))
    return np.unique(np.concatenate(pairs))


def scale(arguments):
    lengths = np.random.default_rng(0).uniform(1, 20, 10**7)
    times = []
    for _ in range(arguments.rounds):
        began = time.perf_counter()
        sampler = BucketBatchSampler(lengths, max_batch_length=BUDGET)
        built = time.perf_counter()
        next(iter(sampler))
        times.append((built - began, time.perf_counter() - built))
    tracemalloc.start()
    next(iter(BucketBatchSampler(lengths, max_batch_length=BUDGET)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    building, planning = np.median(times, axis=0)
    print(
        f"\n10 million items: {building:.2f} s to build, {planning:.2f} s for each epoch, "
        f"{peak / 1e6:.0f} MB at most"
    )
    # Every rank makes the whole plan, so one rank's time is each rank's.
    sampler, began = (
        BucketBatchSampler(lengths, max_batch_length=BUDGET, num_replicas=1024, rank=0),
        time.perf_counter(),
    )
    order, starts, stops = plan = sampler._core.whole_plan(0, 1024)
    seconds = time.perf_counter() - began
    assert (stops > starts).all() and (stops - starts).sum() == len(np.unique(order)) == len(
        lengths
    )
    work = padded_sizes(lengths, plan).reshape(-1, 1024)
    print(
        f"1,024 ranks: {len(work)} steps each, planned in {seconds:.2f} s. A rank's padded batch "
        f"is on average {work.mean() / work.max(axis=1).mean():.1%} of its step's largest; the "
        "ranks' totals differ by at most "
        f"{1 - work.sum(axis=0).min() / work.sum(axis=0).max():.1%}."
    )


if __name__ == "__main__":
    workloads = {
        run.__name__: run for run in (librispeech, others, two_lengths, scale, mixing, packing)
    }
    parsed = parse_arguments(__doc__, workloads)
    for workload in parsed.workloads:
        workloads[workload](parsed)
