"""A loader's chain of samplers: its state, what it says about ranks, and its form as arrays."""

import copy
import functools
import pickle
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from torchdata_ext.batching.plans import PlannedSampler
from torchdata_ext.core.arrays import Array
from torchdata_ext.diagnostics.exceptions import describe_error
from torchdata_ext.loader import random_state
from torchdata_ext.loader.random_state import RandomState
from torchdata_ext.loader.user_state import attribute, is_stateful
from torchdata_ext.system.ranks import rank_and_world_size, replica_and_count

_STOCK = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    list,
    range,
    tuple,
)


def sampler_chain(sampler: Any) -> list[Any]:
    """Return a batch sampler, the sampler inside it, and so on."""
    chain: list[Any] = []
    while sampler is not None and len(chain) < 8 and all(sampler is not link for link in chain):
        chain.append(sampler)
        if isinstance(sampler, PlannedSampler):
            break
        # Accelerate's wrappers have the second name.
        sampler = attribute(sampler, "sampler", attribute(sampler, "batch_sampler"))
    return chain


def runs_users_code(chain: list[Any]) -> bool:
    """Whether any of these samplers is neither torch's nor ours.

    A subclass may do anything as it is iterated.
    """
    return not all(
        type(link) in _STOCK or type(link).__module__.startswith("torchdata_ext.") for link in chain
    )


def with_own_generator(sampler: Any, key: tuple[int, int]) -> Any:
    """Return torch's sampler, or if it has a `generator`, a copy with one seeded from a key.

    Drawing from the user's generator would move it by as much as we read ahead. Its state still
    counts, since ranks and loaders may differ in that.
    """
    if type(sampler) is data.BatchSampler:
        inner = with_own_generator(sampler.sampler, key)
        return data.BatchSampler(inner, sampler.batch_size, sampler.drop_last)
    generator = attribute(sampler, "generator")
    if generator is None:
        return sampler
    sampler = copy.copy(sampler)
    checksum = zlib.crc32(random_state.generator_state(generator))
    seed = random_state.derive_seed(*key, "generator", checksum)
    sampler.generator = torch.Generator(generator.device).manual_seed(seed)
    return sampler


def move_generators(chain: list[Any]) -> None:
    """Draw once from each generator that `with_own_generator` replaces.

    The next loader then has another order.
    """
    if runs_users_code(chain):
        return
    for link in chain:
        generator = attribute(link, "generator")
        if generator is not None:
            torch.rand((), generator=generator, device=generator.device)


def is_sharded_by_rank(chain: list[Any]) -> bool:
    """Whether these are samplers whose state is the same on every rank."""
    return any(isinstance(link, PlannedSampler | data.DistributedSampler) for link in chain)


def mean_batch_size(loader: data.DataLoader[Any]) -> int | None:
    """Return the samples in a batch, for frameworks that count with it, or None if unknown."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if isinstance(sampler, PlannedSampler):
        return sampler._core.usual_batch_size()
    size = loader.batch_size or attribute(sampler, "batch_size")
    return size if isinstance(size, int) else None


class RankShare(NamedTuple):
    """This process's share among those that share the data.

    The ranks of one replica of the model have the same.
    """

    rank: int
    ranks: int
    """The number that a state is saved with: of the sampler's shares, or else of the ranks."""
    shared_seed: int | None = None
    """One that every rank has, if several must agree on a seed."""
    draws_alike: bool = False
    """Whether all ranks must draw alike, since each reads everything and keeps its part."""


def _given_shares(chain: list[Any]) -> list[RankShare]:
    """Return the share that each sampler has been given, even if that is the only share."""
    shares = []
    for link in chain:
        if isinstance(link, PlannedSampler) and link._core.is_sharded:
            rank, ranks = link._core.rank_and_count()
            shares.append(RankShare(rank, ranks, link._core.seed))
        elif isinstance(link, data.DistributedSampler) and hasattr(link, "num_replicas"):
            rank, seed = getattr(link, "rank", 0), getattr(link, "seed", 0)
            shares.append(RankShare(rank, link.num_replicas, seed))
    return shares


def share_count(chain: list[Any]) -> int:
    """Return the number of shares into which the samplers say that they cut the data."""
    return max((share.ranks for share in _given_shares(chain)), default=1)


def share_of(chain: list[Any]) -> RankShare:
    given, world_size = _given_shares(chain), rank_and_world_size()[1]
    for share in given:
        if share.ranks > 1:
            return share
    if given and world_size > 1:
        # The states that earlier releases saved with torch's sampler count the job's ranks, and
        # must still fit.
        if isinstance(chain[0], PlannedSampler):
            return given[0]
        return given[0]._replace(ranks=world_size)
    replica, replicas = replica_and_count()
    return RankShare(replica, world_size, 0 if replicas < world_size else None)


class SamplerSnapshot(NamedTuple):
    """The samplers' state at one time, pickled so that they can't change it afterwards."""

    samplers: tuple[bytes | None, ...] = ()
    iterators: tuple[bytes | None, ...] = ()
    streams: RandomState | None = None
    generators: tuple[bytes, ...] = ()


class Samplers:
    """Everything that decides the order: the chain of samplers and their generators."""

    def __init__(self, index_sampler: Any, generator: torch.Generator | None) -> None:
        self.chain = sampler_chain(index_sampler)
        found = [generator, *(attribute(link, "generator") for link in self.chain)]
        by_id = {id(one): one for one in found if isinstance(one, torch.Generator)}
        self.generators = list(by_id.values())
        self.problem: str | None = None

    def states(self, holders: Iterable[Any]) -> tuple[bytes | None, ...]:
        try:
            return tuple(
                pickle.dumps(one.state_dict()) if is_stateful(one) else None for one in holders
            )
        except Exception as error:
            # Whoever never asks for state must not be stopped by it.
            self.problem = describe_error(error)
            return ()

    def now(self, *, states: bool = True) -> SamplerSnapshot:
        generators = tuple(map(random_state.generator_state, self.generators))
        return SamplerSnapshot(
            samplers=self.states(self.chain) if states else (),
            streams=random_state.capture(),
            generators=generators,
        )

    def load(self, snapshot: SamplerSnapshot) -> None:
        """Put back the samplers and their generators, but not the global random state."""
        for link, state in zip(self.chain, snapshot.samplers, strict=False):
            if state is not None:
                link.load_state_dict(pickle.loads(state))
        for generator, state in zip(self.generators, snapshot.generators, strict=False):
            random_state.set_generator_state(generator, state)

    def epochs(self) -> list[int | None]:
        """Return the epoch of each sampler that has no other state, like `DistributedSampler`."""
        epochs: list[int | None] = []
        for link in self.chain:
            epoch = attribute(link, "epoch") if attribute(link, "set_epoch") else None
            epochs.append(int(epoch) if isinstance(epoch, int) and not is_stateful(link) else None)
        return epochs

    def draw_from(self, generator: torch.Generator) -> bool:
        return any(attribute(link, "generator") is generator for link in self.chain)


class ArrayBatches:
    """This gives the indices of torch's `BatchSampler` as arrays, with the very same draws.

    torch's Python loop costs as much as reading small rows does, and its list takes 40 bytes a
    sample.
    """

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Array]:
        sampler, size = self._batches.sampler, self._batches.batch_size
        length, generator = len(sampler), getattr(sampler, "generator", None)
        if type(sampler) is data.SequentialSampler:
            order = None
        else:
            drawn = generator or torch.Generator().manual_seed(random_state.draw_seed(None))
            order = torch.randperm(length, generator=drawn, device="cpu").numpy()
        for start in range(0, length + 1, size):
            stop = min(start + size, length)
            if stop - start < size:
                if generator is not None:
                    # torch makes one more as it runs out.
                    torch.randperm(length, generator=generator)
                if stop == start or self._batches.drop_last:
                    return
            yield np.arange(start, stop) if order is None else order[start:stop]


def as_array_batches(batches: Any) -> ArrayBatches | None:
    if type(batches) is not data.BatchSampler:
        return None
    sampler: Any = batches.sampler
    if type(sampler) is data.RandomSampler:
        plain = not sampler.replacement and len(sampler) == len(sampler.data_source)
        if plain and _torch_still_agrees():
            return ArrayBatches(batches)
        return None
    if type(sampler) is data.SequentialSampler:
        return ArrayBatches(batches)
    return None


@functools.cache
def _torch_still_agrees() -> bool:
    def run(wrap: Any, generator: torch.Generator | None) -> Any:
        source = generator or torch.default_generator
        source.manual_seed(0)
        sampler = data.RandomSampler(range(9), generator=generator)
        batches = wrap(data.BatchSampler(sampler, 4, False))
        return [(list(batch), random_state.generator_state(source)) for batch in batches]

    with random_state.preserved():
        return all(run(ArrayBatches, one) == run(iter, one) for one in (None, torch.Generator()))
