"""A worker's private memory after it has read a list of a million, with and without sharing."""

import time

import psutil

from torchdata_ext import DataLoader, SharedList

ITEMS = {
    "(path, label)": lambda k: (f"train/n{k % 1000:08}/n{k:012}.JPEG", k % 1000),
    "dicts": lambda k: {"path": f"train/{k:012}.JPEG", "label": k % 1000, "box": [k, 0.5, k + 9]},
}


class Reads:
    """Its one sample is what reading all the items cost."""

    def __init__(self, items):
        self.items = items

    def __getitem__(self, _):
        began = time.perf_counter()
        for number in range(len(self.items)):
            item = self.items[number]
            list(item.values() if isinstance(item, dict) else item)
        seconds = time.perf_counter() - began
        return psutil.Process().memory_full_info().uss, seconds / len(self.items)


if __name__ == "__main__":
    for name, make in ITEMS.items():
        for kind in (SharedList, list):
            began = time.perf_counter()
            dataset = Reads(kind(map(make, range(1_000_000))))
            making = time.perf_counter() - began
            ((private, each),) = DataLoader(dataset, None, sampler=[0], num_workers=1)
            print(
                f"{name:<14}{kind.__name__:<11}{private / 1e6:5.0f} MB private, "
                f"{each * 1e6:.1f} µs an item, {making:.1f} s to make"
            )
