"""At how many workers the training process becomes the bottleneck, by each side's processor time.

With two workers, a batch costs them so much between them and the training process so much. That
process can keep busy as many workers as the first is times the second, if it does nothing else.
"""

import contextlib
import multiprocessing
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import parse_arguments
from benchmarks.workloads import README

NAMES = [name for name in README if not name.startswith("train")]


def clocks():
    workers = (psutil.Process(child.pid) for child in multiprocessing.active_children())
    return time.process_time(), sum(sum(worker.cpu_times()[:2]) for worker in workers)


def seconds_a_batch(workload, seconds):
    """Return the processor time of the training process, and that of the workers."""
    batches = iter(workload.ours().make(2))
    for length in (seconds / 3, seconds):  # The first is to warm up.
        before, count, until = clocks(), 0, time.perf_counter() + length
        while time.perf_counter() < until:
            next(batches)
            count += 1
        after = clocks()
    return [(new - old) / count for new, old in zip(after, before, strict=True)]


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, NAMES)
    multiprocessing.set_start_method("fork")
    print("| Name | The training process, µs a batch | A worker | Workers that it can serve |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads:
            with contextlib.closing(README[name](Path(scratch))) as workload:
                own, workers = seconds_a_batch(workload, 1.5 * arguments.stretch)
            print(f"| `{name}` | {own * 1e6:,.0f} | {workers * 1e6:,.0f} | {workers / own:,.0f} |")
