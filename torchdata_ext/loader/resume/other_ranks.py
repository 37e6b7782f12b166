"""Resuming from a state that another rank saved, or that was saved on another number of ranks.

Frameworks hand every rank that of rank 0. Its place in the epoch serves them all, and its random
streams must not.
"""

from dataclasses import replace
from typing import Any

import torch

from torchdata_ext.batching.plans import PlannedSampler
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import Cursor, StreamCursor, UserState
from torchdata_ext.loader.order.feed import FeedPosition
from torchdata_ext.loader.order.samplers import (
    Samplers,
    SamplerSnapshot,
    is_sharded_by_rank,
    move_generators,
    runs_users_code,
)
from torchdata_ext.loader.resume.stored import LoaderState
from torchdata_ext.loader.user_state import SAVE_EACH, inexact_resume


def without_random_parts(
    state: LoaderState, rank: int, key_rank: int, *, same_seed: bool
) -> LoaderState:
    """Return another rank's state with what its workers drew left out.

    `key_rank` is this one's in a `SeedKey`.
    """

    # A stream is tried with this seed. If the one that this rank had is unknown, any other must
    # give the same stream.
    trial_seed = random_state.derive_seed(rank, "trial")
    if same_seed and state.seed is not None:
        trial_seed = state.seed

    def adapted(cursor: Cursor) -> Cursor:
        return cursor.for_another_rank(cursor.key and (trial_seed, cursor.key[1], key_rank))

    cursors = [one and adapted(one) for one in state.position.cursors]
    position = state.position._replace(cursors=cursors)
    base_seed = state.base_seed and random_state.derive_seed(state.base_seed, rank)
    return replace(state, position=position, base_seed=base_seed)


def with_stream_state_in_workers(state: LoaderState, workers: int) -> LoaderState:
    """Move the state of the training process's copy of a stream to the workers.

    They check it before they use it.
    """
    if state.dataset is None:
        return state
    at_start = StreamCursor(state=UserState(state.dataset), over=True, is_foreign=True)
    cursors: list[Cursor | None] = [
        one or at_start for one in state.position.cursors or [None] * workers
    ]
    return replace(state, dataset=None, position=state.position._replace(cursors=cursors))


def with_own_generators(
    state: LoaderState, config: Config, samplers: Samplers, *, same_seed: bool, exact: bool
) -> LoaderState:
    """Return the state with this rank's own generators, wherever the ranks seed them apart."""
    is_derived = same_seed and not runs_users_code(samplers.chain)
    if is_derived:
        move_generators(samplers.chain)  # As the first epoch of the saved run did.
    own = {}
    pairs = zip(samplers.generators, state.now.generators, strict=False)
    for number, (generator, saved) in enumerate(pairs):
        # It only seeds workers, which must differ between ranks.
        if not samplers.draw_from(generator):
            own[number] = random_state.generator_state(generator)
        elif _seed_in(saved, generator) != generator.initial_seed():
            if exact and not is_derived:
                raise inexact_resume(
                    f"The state is another rank's, whose generator has another seed. {SAVE_EACH}"
                )
            own[number] = random_state.generator_state(generator)

    def adapted(snapshot: SamplerSnapshot) -> SamplerSnapshot:
        states = (own.get(number, saved) for number, saved in enumerate(snapshot.generators))
        return snapshot._replace(generators=tuple(states))

    feed_position = state.feed_position
    if feed_position is not None:
        feed_position = replace(feed_position, origin=adapted(feed_position.origin))
    return replace(state, now=adapted(state.now), feed_position=feed_position)


def _seed_in(saved: bytes, like: torch.Generator) -> int:
    generator = torch.Generator(like.device)
    random_state.set_generator_state(generator, saved)
    return generator.initial_seed()


def check_in_order(position: FeedPosition) -> None:
    """Refuse a place that only the rank which saved it had."""
    if position.has_gaps:
        raise inexact_resume(
            f"With in_order=False, each rank had been given other batches. {SAVE_EACH} Keep the "
            "number of ranks."
        )


def on_more_or_fewer_ranks(
    position: FeedPosition, chain: list[Any], config: Config, before: int, ranks: int
) -> FeedPosition:
    if isinstance(chain[0], PlannedSampler):
        return position.without_read_ahead()  # That belongs to the old plan.
    if config.iterable or is_sharded_by_rank(chain) or runs_users_code(chain):
        raise ValueError(
            f"The state doesn't fit this loader: it is from the middle of an epoch on {before} "
            f"ranks, and there are now {ranks}. Only BucketBatchSampler and BlockShuffleSampler "
            "can share out the rest again."
        )
    return position
