"""Samples per second when each waits 20 ms, as on a network: two workers, batches of 32."""

import asyncio
import functools
import time

from torch.utils import data

from benchmarks import loader_workloads as workloads
from benchmarks.harness import Contender, against, compare, parse_arguments, target
from benchmarks.loader import index_batches
from torchdata_ext import DataLoader

WAIT = 0.02
AT_ONCE = 32


class Waiting(workloads.Tiny):
    def __getitem__(self, index):
        time.sleep(WAIT)
        return super().__getitem__(index)


class Awaiting(workloads.Tiny):
    async def __getitem__(self, index):
        await asyncio.sleep(WAIT)
        return super().__getitem__(index)


def waiting(arguments):
    batches = index_batches(Waiting())

    def load(kind, dataset, options, workers):
        return kind(dataset, batch_sampler=batches, num_workers=workers, **options)

    ours = {"concurrency": AT_ONCE}
    contenders = [
        Contender("torchdata_ext, threads", functools.partial(load, DataLoader, Waiting(), ours), [2]),
        Contender("torchdata_ext, async", functools.partial(load, DataLoader, Awaiting(), ours), [2]),
        Contender("torch", functools.partial(load, data.DataLoader, Waiting(), {}), [2]),
    ]
    title = f"{WAIT * 1e3:g} ms of waiting a sample, concurrency={AT_ONCE}"
    results = compare(title, contenders, arguments, unit="samples/s", size=lambda batch: len(batch[1]), seconds=2)
    print(f"  limit, if nothing but the wait took time: {2 * AT_ONCE / WAIT:,.0f} samples/s")
    against(results, 20, "torch")
    target("async against torch", results["torchdata_ext, async"].over(results["torch"]), 20)


if __name__ == "__main__":
    waiting(parse_arguments(__doc__, ["waiting"]))
