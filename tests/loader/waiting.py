"""Datasets whose samples wait.

They wait for one another, so a test passes only if they really overlap.
"""

import asyncio
import threading
import time

import torch


class Meeting:
    """Each sample waits until `size` are in progress, and says on which thread it ran."""

    def __init__(self, length, size):
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        vars(self).setdefault("barrier", threading.Barrier(self.size)).wait(30)
        return index, threading.get_native_id()


class AsyncMeeting(Meeting):
    """The same with tasks, and it says how many were in progress.

    A barrier belongs to one event loop.
    """

    running = 0

    async def __getitem__(self, index):
        self.running += 1
        running = self.running
        await asyncio.wait_for(
            vars(self).setdefault("barrier", asyncio.Barrier(self.size)).wait(), 30
        )
        self.running -= 1
        return index, running


class Slow:
    """Later samples finish sooner.

    Those in `bad` run `fault` while their neighbours are still waiting.
    """

    def __init__(self, length=16, bad=(), fault=None, start=0):
        self.length, self.bad, self.fault, self.start = length, bad, fault, start

    def __len__(self):
        return self.length

    def delay(self, index):
        return 0.002 if index in self.bad else 0.02 - 0.002 * (index % 8)

    def finish(self, index):
        if index in self.bad:
            self.fault()
        return torch.tensor(self.start + index)

    def __getitem__(self, index):
        time.sleep(self.delay(index))
        return self.finish(index)


class AsyncSlow(Slow):
    async def __getitem__(self, index):
        await asyncio.sleep(self.delay(index))
        return self.finish(index)


class AsyncStuck(AsyncSlow):
    async def __getitem__(self, index):
        if index in self.bad:
            await self.never_answered()
        return await super().__getitem__(index)

    async def never_answered(self):
        await asyncio.Event().wait()


def sleep_for_ever():
    while True:
        time.sleep(1000)


def flat(loader):
    return [int(value) for batch in loader for value in batch]
