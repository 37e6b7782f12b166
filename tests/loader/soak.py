"""Kill random workers at random moments under on_error="retry", and check that nothing is lost or
leaked.
"""

import argparse
import gc
import os
import random
import statistics
import threading
import time
import warnings
import zlib

import numpy as np
import psutil
import torch

from torchdata_ext import DataLoader, WorkerCrashError


class Noisy:
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        return torch.rand(3000) + random.random() + np.random.rand(), index


def make_loader(**options):
    return DataLoader(Noisy(), 8, shuffle=True, num_workers=2, **options)


def digest(batch):
    return zlib.crc32(batch[0].numpy().tobytes() + batch[1].numpy().tobytes())


def held():
    gc.collect()
    me = psutil.Process()
    slabs = sum(
        "torchdata_ext." in region.path and "memfd" in region.path
        for region in me.memory_maps(grouped=False)
    )
    return {
        "processes": len(me.children()),
        "descriptors": me.num_fds(),
        "slabs": slabs,
        "shm": os.listdir("/dev/shm"),
    }


def soak(kills):
    chance, before, deaths, epoch, memory = random.Random(0), held(), 0, 0, []
    while deaths < kills:
        options = {"seeding": ("worker", "batch")[epoch % 2]}
        torch.manual_seed(epoch)
        expected = list(map(digest, make_loader(**options)))
        torch.manual_seed(epoch)
        loader = make_loader(on_error="retry", **options)
        batches, got, timer = iter(loader), [], None
        for step, batch in enumerate(batches):
            got.append(digest(batch))
            if step % 12 == 0 and not (timer and timer.is_alive()):
                # The delay spreads kills over loading, collating, sending and idling.
                timer = threading.Timer(
                    chance.uniform(0, 0.004), chance.choice(batches._workers).kill
                )
                timer.start()
        timer.join()
        if got != expected:
            raise SystemExit(f"Epoch {epoch} differs from the one without kills.")
        deaths, epoch = deaths + len(loader.failures), epoch + 1
        del loader, batches, batch, timer
        if held() != before:
            raise SystemExit(f"Leaked after epoch {epoch}: {before} became {held()}.")
        memory.append(psutil.Process().memory_info().rss / 1e6)
    print(
        f"{deaths:,} workers killed in {epoch} epochs of 4,000 samples; each epoch equals its "
        "unbroken twin."
    )
    print(
        f"No process, descriptor or slab is left. Memory: {memory[:2][-1]:.1f} MB, then "
        f"{memory[-1]:.1f} MB."
    )


def show_delays(what, delays):
    print(f"{what}: {statistics.median(delays) * 1e3:.0f} ms, at most {max(delays) * 1e3:.0f} ms.")


def time_to_report():
    delays = []
    for _ in range(20):
        batches = iter(make_loader())
        next(batches)
        began = time.perf_counter()
        batches._workers[1].kill()
        try:
            list(batches)
        except WorkerCrashError:
            delays.append(time.perf_counter() - began)
    show_delays("From a kill to WorkerCrashError", delays)


def time_to_end_orphans():
    delays = []
    for _ in range(20):
        read_end, write_end = os.pipe()
        if (parent := os.fork()) == 0:
            batches = iter(
                make_loader(
                    collate_fn=lambda _, end=write_end: (os.write(end, b"."), time.sleep(60))
                )
            )
            next(batches)
            os._exit(1)
        os.close(write_end)
        os.read(read_end, 1), os.read(read_end, 1)
        began = time.perf_counter()
        os.kill(parent, 9)
        os.read(read_end, 1)  # Returns when the last hung worker has gone.
        delays.append(time.perf_counter() - began)
        os.waitpid(parent, 0)
        os.close(read_end)
    show_delays("From the parent's SIGKILL to no worker", delays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    warnings.simplefilter("ignore", RuntimeWarning)
    soak(parser.parse_args().kills)
    time_to_report()
    time_to_end_orphans()
