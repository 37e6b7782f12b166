"""Putting our loader inside Accelerate's wrapper.

Its own `prepare` builds a stock loader, and shards a sampler that has sharded itself.
"""

import copy
from typing import Any

from torchdata_ext.batching.plans import PlannedSampler, sharded_copy
from torchdata_ext.compat import accelerate_private
from torchdata_ext.compat.device_meshes import accelerates_mesh
from torchdata_ext.integrations._metrics import trim_metrics
from torchdata_ext.loader.dataloader import DataLoader, why_left_to_torch
from torchdata_ext.loader.history import config_of, history_of
from torchdata_ext.loader.order.samplers import (
    RankShare,
    is_sharded_by_rank,
    mean_batch_size,
    sampler_chain,
    share_count,
    share_of,
)
from torchdata_ext.loader.resume.stored import LoaderState
from torchdata_ext.system.ranks import rank_and_world_size, replica_and_count

_MICRO_BATCH = "train_micro_batch_size_per_gpu"


def prepare_loader(accelerator: Any, loader: DataLoader[Any]) -> Any:
    """Like `accelerator.prepare(loader)`, but the result keeps our engine, options and state.

    Our samplers give each process its share, unless they were made with `distributed=False`. Under
    a device mesh, the processes that hold one copy of the model get the same share.

    Under DeepSpeed, call this before `accelerator.prepare`. It then fills in a micro batch size of
    "auto".

    Args:
        accelerator: The job's `accelerate.Accelerator`.
        loader: One of our loaders, which is copied and left as it is.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"prepare_loader needs a torchdata_ext DataLoader, not {type(loader).__name__}."
        )
    ours = copy.copy(loader)
    _tell_deepspeed(accelerator, loader)
    chain = sampler_chain(config_of(loader).index_sampler)
    if is_sharded_by_rank(chain):
        prepared = _sharded_by_its_sampler(accelerator, ours, chain)
    else:
        prepared = _sharded_by_accelerate(accelerator, ours)
    prepared.base_dataloader = ours
    _StateKeeper(prepared, ours).take_over()
    return prepared


def _tell_deepspeed(accelerator: Any, loader: DataLoader[Any]) -> None:
    """Fill in a micro batch size of "auto".

    `accelerator.prepare` takes it from the loaders that it gets, and it gets none.
    """
    plugin = accelerator.deepspeed_plugin
    if plugin is None:
        return
    config = plugin.deepspeed_config
    if config.get("tensor_parallel", {}).get("autotp_size", 0) > 1 and accelerates_mesh() is None:
        raise ValueError(
            "Under DeepSpeed's tensor parallelism, only accelerator.prepare tells which ranks "
            f"share a batch. Set {_MICRO_BATCH} to a number, and call that before prepare_loader."
        )
    size = mean_batch_size(loader) if plugin.is_auto(_MICRO_BATCH) else None
    if size is None:
        return
    chain = sampler_chain(config_of(loader).index_sampler)
    if accelerator.split_batches and not is_sharded_by_rank(chain):
        size //= accelerator.num_processes
    config[_MICRO_BATCH] = size


def dispatches(prepared: Any) -> bool:
    """Whether rank 0 reads the batches of all ranks and hands them out."""
    from accelerate.data_loader import DataLoaderDispatcher

    return issubclass(type(prepared), DataLoaderDispatcher)


def _sharded_by_its_sampler(accelerator: Any, loader: DataLoader[Any], chain: list[Any]) -> Any:
    """Wrap a loader whose sampler takes its own share, as if the job had one process."""
    replica, replicas = replica_and_count()
    if isinstance(chain[0], PlannedSampler) and chain[0]._core.needs_sharding:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(loader)[name] = sharded_copy(chain[0], replica, replicas)
    elif replicas < share_count(chain) and replicas < rank_and_world_size()[1]:
        shares = share_count(chain)
        raise ValueError(
            f"The sampler makes {shares} shares, but the device mesh has {replicas} data-parallel "
            "replicas, so the ranks of one replica would get different samples. Give it "
            f"num_replicas={replicas} and rank={replica}."
        )
    return wrap_unsharded(accelerator, loader)


def wrap_unsharded(accelerator: Any, loader: DataLoader[Any]) -> Any:
    """Put a loader that gives just this rank's batches in Accelerate's wrapper."""
    from accelerate.data_loader import prepare_data_loader

    prepared = prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=accelerator.device_placement,
        dispatch_batches=False,
        non_blocking=accelerator.non_blocking,
    )
    prepared = _checked(prepared)
    prepared.base_dataloader = loader
    trim_metrics(accelerator, prepared, loader)
    return _registered(accelerator, prepared)


def _sharded_by_accelerate(accelerator: Any, loader: DataLoader[Any]) -> Any:
    """Let Accelerate shard a stock loader, and give ours the samplers or dataset that it made."""
    from accelerate.data_loader import IterableDatasetShard

    replica, replicas = replica_and_count()
    if _accelerate_knows_the_shares(replicas):
        prepared = _checked(accelerator.prepare_data_loader(loader))
    else:
        prepared = _sharded_between_replicas(accelerator, loader, replica, replicas)
    stock, history = prepared.base_dataloader, history_of(loader)
    for name in ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last"):
        vars(loader)[name] = getattr(stock, name)
    if isinstance(loader.dataset, IterableDatasetShard):
        # Each rank reads the whole stream and keeps its part, so all must draw the same random
        # numbers.
        history.checkpointer.share = RankShare(replica, replicas, shared_seed=0, draws_alike=True)
    elif dispatches(prepared):
        # The other ranks' loaders stand idle.
        history.checkpointer.share = share_of([])._replace(rank=0)
    return prepared


def _accelerate_knows_the_shares(replicas: int) -> bool:
    """Whether each rank is a replica of the model, or all are one tensor-parallel replica."""
    mesh = accelerates_mesh()
    if mesh is None or replicas == rank_and_world_size()[1]:
        return True
    return replicas == 1 and mesh.mesh_dim_names == ("tp",)


def _sharded_between_replicas(
    accelerator: Any, loader: DataLoader[Any], replica: int, replicas: int
) -> Any:
    """Wrap a loader with the shares that we have found in the device mesh.

    Accelerate's own arithmetic overlooks pipeline stages, and its dispatching knows only tensor
    parallelism.
    """
    from accelerate.data_loader import prepare_data_loader

    if accelerator.dispatch_batches:
        raise ValueError(
            "Accelerate can't dispatch batches by this device mesh. Leave dispatch_batches unset."
        )
    options = ("split_batches", "even_batches", "use_seedable_sampler", "data_seed", "non_blocking")
    prepared = prepare_data_loader(
        loader,
        accelerator.device,
        replicas,
        replica,
        put_on_device=accelerator.device_placement,
        rng_types=accelerator.rng_types.copy(),
        dispatch_batches=False,
        **{name: getattr(accelerator.dataloader_config, name) for name in options},
    )
    return _registered(accelerator, _checked(prepared))


def _checked(prepared: Any) -> Any:
    if "base_dataloader" not in vars(prepared):
        raise RuntimeError(
            "prepare_loader needs Accelerate 1.0 or later, on a device other than XLA."
        )
    return prepared


def _registered(accelerator: Any, prepared: Any) -> Any:
    accelerate_private.mark_prepared(prepared)
    return accelerator.prepare_data_loader(prepared)


class _StateKeeper:
    """This keeps the epoch and the state of our loader on behalf of Accelerate's wrapper.

    The wrapper reads one step ahead, so the state has to be noted before each step is read. Noting
    it is cheap, and the rest of the work waits until somebody asks for the state.
    """

    def __init__(self, prepared: Any, loader: DataLoader[Any]) -> None:
        self._prepared = prepared
        self._loader = loader
        self._checkpointer = history_of(loader).checkpointer
        self._noted: LoaderState | RuntimeError | None = None
        self._finished = False

    def take_over(self) -> None:
        """Put our methods in place of the wrapper's own."""
        prepared = self._prepared
        prepared.set_epoch = self.set_epoch
        prepared.state_dict, prepared.load_state_dict = self.state_dict, self.load_state_dict
        if dispatches(prepared):
            # It asks before each rank's batch, and by the last of those it is too late for the
            # rest.
            accelerate_private.call_to_note_state(prepared, self.note_if_finished)
            accelerate_private.call_before_each_step(prepared, self.note)
        else:
            accelerate_private.call_to_note_state(prepared, self.note)

    def set_epoch(self, epoch: int) -> None:
        type(self._prepared).set_epoch(self._prepared, epoch)
        self._loader.set_epoch(epoch)

    def note(self) -> None:
        self._finished = self._prepared.end_of_dataloader
        self._noted = self._checkpointer.note(config_of(self._loader))

    def note_if_finished(self) -> None:
        if self._prepared.end_of_dataloader:
            self.note()

    def state_dict(self) -> dict[str, Any]:
        config = config_of(self._loader)
        if self._noted is None or why_left_to_torch(self._loader):
            state = self._loader.state_dict()
        else:
            complete = self._checkpointer.complete(config, self._noted)
            state = self._checkpointer.encode(config, complete)
        return {**state, "_iterator_finished": self._finished}

    def load_state_dict(self, state: dict[str, Any], *, exact: bool = True) -> None:
        state = dict(state)
        finished = bool(state.pop("_iterator_finished", False))
        self._loader.load_state_dict(state, exact=exact)
        self._checkpointer.leave_random_state()  # Accelerate restores each rank's own.
        self._noted, self._finished = None, finished
        # The wrapper sets the epoch from this count whenever it is iterated.
        epoch = self._checkpointer.epochs.next if state else 0
        self._prepared.iteration = epoch + 1 if finished else epoch
