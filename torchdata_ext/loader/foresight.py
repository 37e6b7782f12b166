"""When a loader may work further ahead than torch's does, which is only where nobody can tell that it did."""

import contextlib
import functools
import itertools

from torchdata_ext.loader.engine.driver import Guesser
from torchdata_ext.loader.order import forecast
from torchdata_ext.loader.order.feed import Feed
from torchdata_ext.loader.stamps import Stamps, are_settled
from torchdata_ext.loader.survey import Survey
from torchdata_ext.loader.transport.records import Job, Order, Start
from torchdata_ext.loader.user_state import epoch_takers, is_stateful, is_storable


def _following(epoch: int, before: int | None) -> int:
    """An epoch's number counts up, unless it stood still last time."""
    return epoch if epoch == before else epoch + 1


class Foresight:
    """This judges what one pool's workers may load early, and guesses the next epoch for them."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._has_state = job.iterable or is_stateful(job.dataset)
        self._last: tuple[int | None, int | None] = None, None  # The loader's epoch and the sampler's.
        self._guessed_from: tuple[Survey, int, Stamps] | None = None

    def _survey(self) -> Survey:
        return Survey(self._job.dataset, self._job.collate_fn)

    def may_read_deeper(self, feed: Feed, start: Start) -> bool:
        # After a `break`, the batches that were loaded ahead have moved a persistent worker's random streams.
        if self._has_state or (self._job.persistent and start.key is None):
            return False
        if not forecast.is_silent(feed.samplers.chain):
            return False
        survey = self._survey()
        return not survey.can_be_steered and not (self._job.persistent and survey.remembers)

    def guesser(self, feed: Feed, start: Start) -> Guesser | None:
        """Return a function that guesses the epoch after this one, or None if there must be no guess."""
        job = self._job
        # A dataset's set_epoch may change anything, and a worker can't hear of the next epoch in time.
        if not job.persistent or self._has_state or epoch_takers(job.dataset):
            return None
        if not forecast.is_foreseeable(feed.samplers.chain, keyed=start.key is not None):
            return None
        return functools.partial(self._guess, feed, start)

    def _guess(self, feed: Feed, start: Start, count: int) -> tuple[Start, list[Order]]:
        survey = self._survey()
        # With torch's seeding we promise torch's batches. Of a worker's state we can undo only the global streams,
        # and we can't be sure of noticing a file that is rewritten between epochs.
        if start.key is None and (survey.remembers or self._job.worker_init_fn or survey.reads_files):
            return start, []
        if (checksum := survey.shared_checksum()) is None or not are_settled(stamps := survey.stamps()):
            return start, []
        self._guessed_from = survey, checksum, stamps
        own = forecast.own_epoch(feed)
        last, self._last = self._last, (start.epoch, own)
        epoch, own = _following(start.epoch, last[0]), own if own is None else _following(own, last[1])
        key = start.key and (start.key[0], epoch, start.key[2])
        orders = []
        with contextlib.suppress(Exception):  # The real sampler will raise it again, in its turn.
            batches = forecast.first_batches(feed.samplers.chain[0], own, key and key[:2], arrays=feed.gives_arrays)
            orders = [Order(*pair) for pair in enumerate(itertools.islice(batches, count))]
        return Start(epoch, key, None), orders if all(is_storable(order.indices) for order in orders) else []

    def guesses_are_stale(self) -> bool:
        """Whether the dataset's files, or memory that it shares with its workers, have changed since the last guess."""
        guessed_from, self._guessed_from = self._guessed_from, None
        if guessed_from is None:
            return False
        survey, checksum, stamps = guessed_from
        return (survey.shared_checksum(), survey.stamps()) != (checksum, stamps)
