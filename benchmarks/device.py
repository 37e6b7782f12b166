"""Host-to-GPU transfer of 77 MB batches. It needs a CUDA device."""

import itertools
import statistics
import time

import torch
from torch.utils import data

from benchmarks.harness import Contender, Endless, against, compare, parse_arguments, target
from torchdata_ext import DataLoader, DevicePrefetcher

SHAPE = (128, 3, 224, 224)


class Images:
    def __getitem__(self, index):
        return torch.full(SHAPE[1:], float(index))


def arrived(batches):
    for batch in batches:
        torch.cuda.current_stream().synchronize()
        yield batch


def gigabytes(batch):
    return batch.nbytes / 1e9


def normalise(batch):
    return batch.cpu()


def bandwidth(arguments):
    pageable = torch.rand(SHAPE)
    pinned = pageable.pin_memory()
    makers = {
        "torchdata_ext, staging=False": lambda _: DevicePrefetcher(itertools.repeat(pinned), "cuda", staging=False),
        "torchdata_ext, from pageable": lambda _: DevicePrefetcher(itertools.repeat(pageable), "cuda"),
        "bare pinned copy": lambda _: (pinned.to("cuda", non_blocking=True) for _ in itertools.count()),
    }
    contenders = [Contender(name, lambda n, m=m: arrived(m(n)), [0], normalise=normalise) for name, m in makers.items()]
    against(compare("bandwidth", contenders, arguments, unit="GB/s", size=gigabytes), 0.9, "bare pinned copy")


def overlap(arguments):
    pageable, shares = torch.rand(SHAPE), []

    def seconds(batches):
        began = None
        for batch in itertools.islice(batches, 41):
            torch.cuda._sleep(50_000_000)
            batch[0, 0, 0, 0].item()  # As a loop that logs its loss does.
            began = began or time.perf_counter()
        return time.perf_counter() - began

    for _ in range(arguments.rounds):
        alone = seconds(itertools.repeat(pageable.cuda()))
        shares.append(1 - alone / seconds(DevicePrefetcher(itertools.repeat(pageable), "cuda")))
    print(f"\nbehind a longer step, the loop waits {statistics.median(shares):.1%} of the time")
    target("against 5%", 0.05 / max(statistics.median(shares), 1e-4), 1)


def loaders(arguments):
    batches = Endless([list(range(SHAPE[0]))])

    def theirs(workers):
        loader = data.DataLoader(Images(), batch_sampler=batches, num_workers=workers, pin_memory=True)
        return arrived(batch.to("cuda", non_blocking=True) for batch in loader)

    def ours(workers):
        return arrived(DataLoader(Images(), batch_sampler=batches, num_workers=workers, device="cuda"))

    contenders = [
        Contender(n, m, (2, 4, 8), normalise=normalise) for n, m in (("torchdata_ext", ours), ("torch", theirs))
    ]
    against(compare("loaders", contenders, arguments, unit="GB/s", size=gigabytes, seconds=2), 1.5, "torch")


if __name__ == "__main__":
    workloads = {"bandwidth": bandwidth, "overlap": overlap, "loaders": loaders}
    parsed = parse_arguments(__doc__, workloads)
    if not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device.")
    for workload in parsed.workloads:
        workloads[workload](parsed)
