"""The places in the loader and its diagnostics."""

import sys
import time

PLACES = {
    "cheap_state_seconds": "loader.user_state:_CHEAP_SECONDS",
    "wait_per_state_cost": "loader.user_state:_WAIT_PER_COST",
    "most_replayed": "loader.worker.stream_progress:_MOST_REPLAYED",
    "encode_state": "loader.resume.stored:LoaderState.encode",
    "checksum_order": "loader.order.feed:_checksum",
    "check_order_is_plain": "loader.order.feed:is_plain",
    "batch_is_cheap": "loader.iterator:is_cheap",
    "unpack_batch": "loader.iterator:decoded",
    "send_message": "loader.transport.channel:Channel.send",
    "most_mapped_batches": "loader.transport.slabs:_MAX_LEASES",
    "segments_as_on_windows": "loader.transport.slabs:_WINDOWS",
    "start_worker": "loader.pool:WorkerProcess",
    "selector": "loader.pool:_Selector",
    "health_check_seconds": "loader.pool:TICK",
    "tune": "loader.tuning.policy:decide",
    "quick_epoch_seconds": "loader.tuning.tuner:_QUICK",
    "oom_kills": "diagnostics.system:oom_kills",
    "vary_start_method": "loader.failures.diagnose:_Diagnoser._vary",
}


def in_our_engine():
    """Return whether our loader, and not torch's, is running the caller."""
    from torchdata_ext.loader.worker.fetcher import Fetcher

    frame = sys._getframe()
    while frame and frame.f_code is not Fetcher.fetch.__code__:
        frame = frame.f_back
    return frame is not None


def resize(loader, workers, depth=2, wait=True):
    """Do what the tuning policy would, to a running loader whose policy is switched off."""
    from torchdata_ext.loader.history import history_of
    from torchdata_ext.loader.tuning.policy import PoolSize, TuningPlan

    running = history_of(loader).tuner
    running._plan, running._is_settled, running._next_look = (
        TuningPlan(PoolSize(workers, depth)),
        False,
        0,
    )
    (engine := running.engine).resize(workers, depth)
    while not engine.settle():
        if not wait or engine.workers == workers:
            break
        time.sleep(0.002)


def chooses_read_ahead(loader):
    from torchdata_ext.loader.history import history_of

    return history_of(loader).default_depth
