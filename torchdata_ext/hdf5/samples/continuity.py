"""Checking that sources which are to be one series follow each other in time."""

import itertools
import statistics

import numpy as np

from torchdata_ext.core.errors import Mismatch
from torchdata_ext.hdf5.index.descriptions import Period
from torchdata_ext.hdf5.index.labels import Labels
from torchdata_ext.hdf5.index.parts import Parts

_SLACK = 1.5  # Months differ by less than this factor, and one missing time doubles a step.


def check_continuity(parts: Parts) -> None:
    """Raise `DataError` if the step from one source's last time to the next one's first is unlike the other steps."""
    periods = [(source, one.period) for source, one in sorted(parts.descriptions.items()) if one.period is not None]
    joins = []
    for (source, period), (following, later) in itertools.pairwise(periods):
        is_adjacent = not parts.rows[source + 1 : following].any()
        if is_adjacent and period.time_units == later.time_units and np.isfinite(later.first - period.last):
            joins.append((later.first - period.last, source, following))
    if not joins:
        return
    steps = [step for _, one in periods for step in (one.least_step, one.greatest_step) if step is not None]
    # Sources of one row have no steps of their own, and say nothing against time running forwards.
    direction = -1 if steps and statistics.median(steps) < 0 else 1
    usual = [step * direction for step in steps] or [statistics.median_low(abs(step) for step, _, _ in joins)]
    least, greatest = max(min(usual), 0) / _SLACK, max(usual) * _SLACK
    order = "Give the files as a list in the order of their times, without overlaps"
    gap = "Add what is missing, or open each unbroken stretch as a dataset and add those together"
    # A wrong order also leaves gaps, so it is reported first.
    wrong = [(join, order) for join in joins if join[0] * direction < least or (not steps and not join[0])]
    wrong += [(join, gap) for join in joins if join[0] * direction > greatest]
    if wrong:
        (_, source, following), remedy = wrong[0]
        end, start = dict(periods)[source], dict(periods)[following]
        raise Mismatch(
            f"With continuous=True, windows would run from {_shown(end, end.last)}, the last time of "
            f"{parts.where(source)}, on to {_shown(start, start.first)}, the first of {parts.where(following)}. "
            f"{remedy}."
        )


def _shown(period: Period, time: float) -> str:
    return Labels(np.array([time]), period.time_units).shown(0)
