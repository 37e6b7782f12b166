"""The one owner of resuming.

Every epoch starts from a state: a loaded one, or else where the loader stands.
"""

import contextlib
import pickle
import time
from dataclasses import dataclass, field, replace
from typing import Any

from torchdata_ext.batching.plans import PlannedSampler
from torchdata_ext.compose.batches import reader_for
from torchdata_ext.diagnostics.exceptions import describe_error
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import MapCursor, UserState, cursor_class
from torchdata_ext.loader.engine import Engine, WorkerPositions
from torchdata_ext.loader.epochs import EpochCounter
from torchdata_ext.loader.order.feed import Feed, FeedPosition
from torchdata_ext.loader.order.samplers import (
    RankShare,
    Samplers,
    is_sharded_by_rank,
    move_generators,
    runs_users_code,
    sampler_chain,
    share_of,
)
from torchdata_ext.loader.resume import other_ranks
from torchdata_ext.loader.resume.stored import LoaderState
from torchdata_ext.loader.transport.messages import EpochStart, LoadedStates
from torchdata_ext.loader.user_state import is_stateful
from torchdata_ext.loader.worker.generators import PrivateGenerators
from torchdata_ext.system.ranks import rank_and_world_size


@dataclass
class Epoch:
    """One epoch, from its plan to its end.

    It outlives its iterator, so that state survives a `break`.
    """

    feed: Feed
    start: EpochStart
    base_seed: int
    position: WorkerPositions
    """Where the workers begin."""
    ranks: int
    """The number of ranks that must stay in step with one another."""
    engine: Engine | None = None
    finished: bool = False
    noted: LoaderState | RuntimeError | None = None
    """Where the loader stood before its latest batch, if the caller has yet to train on that batch.
    """


@dataclass
class Checkpointer:
    """This saves a loader's state, takes a saved one, and plans each epoch."""

    epochs: EpochCounter
    seed: int | None = None
    """The seed of `seeding="batch"`, once it is known."""
    current: Epoch | None = None
    loads: LoadedStates = field(default_factory=LoadedStates)
    """What has been loaded into the training process's copy of the dataset."""
    share: RankShare | None = None
    """This process's share among the ranks, if a framework knows it better than the samplers do."""
    _loaded: LoaderState | None = None
    _loaded_at: float | None = None  # None if the global random state isn't ours to restore.
    _exact: bool = True
    # What each `seed` of the loader gives its sampler.
    _lent: dict[int | None, int] = field(default_factory=dict)
    _to_skip: int = 0

    def lend_seed(self, config: Config) -> None:
        """Give the loader's seed to one of our samplers that has none."""
        sampler = sampler_chain(config.index_sampler)[-1]
        if isinstance(sampler, PlannedSampler):
            if config.seed not in self._lent:
                self._lent[config.seed] = sampler._core.seed_to_lend(config.seed)
            sampler._core.lend_seed(self._lent[config.seed])

    def note(self, config: Config) -> LoaderState | RuntimeError:
        """Return where the loader stands, cheaply, for a caller that reads ahead.

        `complete` does the rest.
        """
        try:
            return self.save(config, idle_copy=False)
        except RuntimeError as error:
            return error  # Whoever never asks for state must not be stopped by it.

    def complete(self, config: Config, noted: LoaderState | RuntimeError) -> LoaderState:
        if isinstance(noted, RuntimeError):
            raise noted
        return replace(noted, dataset=self.save(config).dataset)

    def encode(self, config: Config, state: LoaderState) -> dict[str, Any]:
        """Return a state's stored form, marked as this process's unless it serves all ranks."""
        chain = sampler_chain(config.index_sampler)
        is_keyed = config.seeding == "batch" and not is_stateful(config.dataset)
        serves_all = is_keyed and config.in_order and is_sharded_by_rank(chain)
        return state.encode(None if serves_all else self.process_number(config))

    def process_number(self, config: Config) -> int:
        """Return this process's rank in the job, or else the rank that its sampler was given."""
        rank, ranks = rank_and_world_size()
        if ranks > 1:
            return rank
        return share_of(sampler_chain(config.index_sampler)).rank

    def save(self, config: Config, *, idle_copy: bool = True) -> LoaderState:
        """Return where the loader stands.

        `idle_copy` is whether to ask a dataset whose workers have their own copies.
        """
        if self._loaded is not None:
            return self._loaded
        self.lend_seed(config)
        last = self.current
        samplers = Samplers(config.index_sampler, config.generator)
        # In mid-epoch, the feed's position has the samplers' state.
        midway = bool(last and last.engine and not last.finished)
        now = samplers.now(states=not midway)
        share = self.share or share_of(samplers.chain)
        state = LoaderState(
            fit=_fit(config, samplers),
            epoch=self.epochs.next,
            seed=self.seed,
            rank=share.rank,
            ranks=share.ranks,
            now=now,
        )
        problems = [samplers.problem]
        if last and last.engine and midway:
            state.epoch = last.start.epoch
            state.feed_position = last.feed.position()
            state.base_seed = last.base_seed
            state.position = last.engine.position()
            problems.append(last.feed.samplers.problem)
        elif last and last.engine and config.persistent_workers:
            state.base_seed = last.base_seed
            state.position = last.engine.position().between_epochs()
        problems += [cursor.problem for cursor in state.position.cursors if cursor]
        if config.num_workers and idle_copy:
            _add_idle_dataset(state, config)
        elif not config.num_workers and not midway:
            problem = _add_inline_dataset(state, config)
            if last is not None:  # A dataset may have no state until it is iterated.
                problems.append(problem)
        problem = next(filter(None, problems), None)
        if problem:
            raise RuntimeError(
                f"The state_dict() of the dataset or sampler failed or can't be pickled: {problem}",
            )
        return state

    def load(self, config: Config, state: LoaderState | None, *, exact: bool) -> None:
        """Make the next epoch start from `state`, or afresh if that is None."""
        if state is not None:
            samplers = Samplers(config.index_sampler, config.generator)
            fit = _fit(config, samplers)
            # It may make its generator on first use, as Accelerate's does.
            if runs_users_code(samplers.chain):
                del fit["number of generators"]
            _check_fit(state, fit)
            self.epochs.load(state.epoch, samplers.chain)
            self.seed = state.seed
        self._loaded = state
        self._loaded_at = time.perf_counter()
        self.current = None
        self._exact = exact

    def leave_random_state(self) -> None:
        """Don't restore the loaded global random state, since a framework does that itself."""
        self._loaded_at = None

    def skip(self, batches: int) -> None:
        """Make a map-style dataset's next epoch pass over its first batches, unloaded."""
        self._to_skip = batches

    def plan(self, config: Config, running: Epoch | None) -> Epoch:
        """Return the next epoch. `running` is the last one, if its workers go on."""
        samplers = Samplers(config.index_sampler, config.generator)
        number = self.epochs.upcoming(samplers.chain)
        share = self.share or share_of(samplers.chain)
        if self._loaded is None:
            self.lend_seed(config)
            planned = self._afresh(config, number, share, running.base_seed if running else None)
            planned.feed.skip(self._to_skip)
        else:
            before = random_state.capture()
            try:
                planned = self._from(self._loaded, config, samplers, number, share)
            except BaseException:
                random_state.restore(before)
                raise
        self._loaded, self.current, self._to_skip = None, planned, 0
        self.epochs.begun(planned.start.epoch, samplers.chain)
        return planned

    def _new_epoch(self, config: Config, number: int, share: RankShare) -> Epoch:
        key = None
        if config.seeding == "batch":
            if self.seed is None:
                # Ranks must agree on it, or rank 0's state would not resume the others.
                given = share.shared_seed if config.seed is None else int(config.seed)
                self.seed = random_state.draw_seed(config.generator) if given is None else given
                move_generators(sampler_chain(config.index_sampler))
            key = self.seed, number, 0 if share.draws_alike else share.rank
        batched = config.batched and not config.iterable
        arrays = reader_for(config.dataset) is not None
        feed = Feed(
            config.index_sampler,
            config.generator,
            batched=batched,
            key=key and key[:2],
            arrays=arrays,
        )
        base_seed = random_state.derive_seed(*key, "workers") if key else 0
        start = EpochStart(epoch=number, key=key, told=self.epochs.call)
        workers = 1 if config.auto else max(config.num_workers, 1)
        position = WorkerPositions([None] * workers)
        return Epoch(
            feed=feed,
            start=start,
            base_seed=base_seed,
            position=position,
            ranks=max(share.ranks, rank_and_world_size()[1]),
        )

    def _afresh(
        self,
        config: Config,
        number: int,
        share: RankShare,
        base_seed: int | None,
    ) -> Epoch:
        planned = self._new_epoch(config, number, share)
        drawn = planned.feed.open(fresh=base_seed is None, workers=config.num_workers > 0)
        if base_seed is not None:  # The workers go on.
            planned.base_seed = base_seed
        elif drawn is not None:
            planned.base_seed = drawn
        return planned

    def _from(
        self,
        state: LoaderState,
        config: Config,
        samplers: Samplers,
        number: int,
        share: RankShare,
    ) -> Epoch:
        """Plan the epoch that follows a loaded state. It is `number`, if that is another one."""
        same_rank = share.rank == state.rank
        known_seed = share.shared_seed if config.seed is None else config.seed
        same_seed = state.seed is not None and state.seed == known_seed
        if not same_rank:
            state = self._for_this_rank(state, config, samplers, share, same_seed=same_seed)
        saved, position = state.feed_position, state.position
        if saved is not None and not self.epochs.is_fixed and number in saved.epochs:
            number = state.epoch  # The sampler was told what it had been told then.
        if saved is not None and number != state.epoch:
            # set_epoch asked for another epoch, which starts from its top.
            saved, position = None, WorkerPositions([])
            if config.persistent_workers:
                position = state.position.between_epochs()
        if saved is not None:
            saved = self._for_these_ranks(saved, state, config, samplers, share)
        streams = self._streams_to_resume_with(state, same_rank=same_rank)
        if state.dataset is not None:
            config.dataset.load_state_dict(pickle.loads(state.dataset))
        if saved is None:
            samplers.load(state.now)
            random_state.restore(streams)
            base_seed = state.base_seed if config.persistent_workers else None
            planned = self._afresh(config, number, share, base_seed)
        else:
            planned = self._new_epoch(config, number, share)
            planned.feed.seek(
                saved,
                workers=config.num_workers > 0,
                same_rank=same_rank,
                same_seed=same_seed,
                exact=self._exact,
            )
            samplers.load(state.now)
            random_state.restore(streams)
            assert state.base_seed is not None
            planned.base_seed = state.base_seed
        blank = planned.position.cursors
        if len(position.cursors) != len(blank):  # `_check_fit` has seen that they may differ.
            position = position._replace(cursors=blank)
        planned.position = position._replace(turn=position.turn % len(blank))
        planned.start = planned.start._replace(exact=self._exact)
        return planned

    def _for_these_ranks(
        self,
        saved: FeedPosition,
        state: LoaderState,
        config: Config,
        samplers: Samplers,
        share: RankShare,
    ) -> FeedPosition:
        """Return the place in the feed to go on from, or raise if this rank can't take it over."""
        if self._exact and (share.rank, share.ranks) != (state.rank, state.ranks):
            other_ranks.check_in_order(saved)
        if share.ranks != state.ranks:
            return other_ranks.on_more_or_fewer_ranks(
                saved,
                samplers.chain,
                config,
                state.ranks,
                share.ranks,
            )
        if isinstance(samplers.chain[0], PlannedSampler) and len(saved.pending) == saved.pulled:
            return saved.without_read_ahead()  # Nothing was delivered, so the plan may change.
        return saved

    def _streams_to_resume_with(
        self,
        state: LoaderState,
        *,
        same_rank: bool,
    ) -> random_state.RandomState:
        """Return the saved random state if it is ours to restore, and otherwise the present one."""
        saved = state.now.streams
        if not same_rank or saved is None or self._loaded_at is None:
            return random_state.capture()
        if random_state.claim(saved, self._loaded_at):
            return saved
        return random_state.capture()  # Another loader from the same checkpoint has gone back.

    def _for_this_rank(
        self,
        state: LoaderState,
        config: Config,
        samplers: Samplers,
        share: RankShare,
        *,
        same_seed: bool,
    ) -> LoaderState:
        key_rank = 0 if share.draws_alike else share.rank
        state = other_ranks.without_random_parts(state, share.rank, key_rank, same_seed=same_seed)
        if config.iterable and self._exact:
            state = other_ranks.with_stream_state_in_workers(state, config.num_workers)
        # Otherwise the framework gives every rank the generator of rank 0.
        if self._loaded_at is not None:
            state = other_ranks.with_own_generators(
                state,
                config,
                samplers,
                same_seed=same_seed,
                exact=self._exact,
            )
        return state


def _add_idle_dataset(state: LoaderState, config: Config) -> None:
    """Add the state of the training process's copy of a dataset whose workers have their own."""
    if is_stateful(config.dataset):
        with contextlib.suppress(Exception):  # It may have none, since it is never iterated.
            state.dataset = pickle.dumps(config.dataset.state_dict())


def _add_inline_dataset(state: LoaderState, config: Config) -> str | None:
    """Add where a dataset without workers stands between epochs, or return why that failed."""
    if is_stateful(config.dataset):
        try:
            own = UserState(dataset=pickle.dumps(config.dataset.state_dict()))
        except Exception as error:
            return describe_error(error)
        kind = cursor_class(iterable=config.iterable)
        state.position = WorkerPositions([kind(state=own, over=True)])
    elif not config.iterable and config.seeding == "worker":
        generators = PrivateGenerators(config)
        if generators.find():
            state.position = WorkerPositions(
                [MapCursor(over=True, generators=generators.capture())],
            )
    return None


def _fit(config: Config, samplers: Samplers) -> dict[str, Any]:
    """Return what must be the same in the loader that resumes."""
    length = None
    if not config.iterable:
        with contextlib.suppress(TypeError, NotImplementedError):
            length = len(config.dataset)
    kinds = [type(link) for link in samplers.chain]
    return {
        "dataset kind": "iterable" if config.iterable else "map-style",
        "dataset length": length,
        "batch_size": config.batch_size,
        "drop_last": config.drop_last,
        "seeding": config.seeding,
        "torch samplers": [kind.__name__ for kind in kinds if kind.__module__.startswith("torch.")],
        "samplers with state": [is_stateful(link) for link in samplers.chain],
        "number of generators": len(samplers.generators),
        "num_workers": config.num_workers,
        "persistent_workers": config.persistent_workers,
    }


def _check_fit(state: LoaderState, ours: dict[str, Any]) -> None:
    in_workers = any(one and (one.state or one.anchor) for one in state.position.cursors)
    by_batch = ours["seeding"] == "batch" and ours["dataset kind"] == "map-style" and not in_workers
    free = ("num_workers", "persistent_workers") if state.base_seed is None or by_batch else ()
    for name, value in ours.items():
        if state.fit.get(name) != value and name not in free:
            hint = ' Only seeding="batch", on a map-style dataset without state, lets it change.'
            raise ValueError(
                f"The state doesn't fit this loader: {name} was {state.fit.get(name)!r} and is now "
                f"{value!r}.{hint if name == 'num_workers' else ''}",
            )
