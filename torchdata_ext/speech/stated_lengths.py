"""Comparing a recording's length with what its line says. Where they differ much, its text isn't that audio's."""

import math

from torchdata_ext.audio.span import Mismatch
from torchdata_ext.speech.manifests.index import Index

SLACK = 0.15
"""The seconds by which rounding and a lossy format's padding may change a length."""

OVERSHOOT = 0.5
"""The seconds by which a segment may pass the end of its recording, as in Kaldi."""


def margin(stated: float) -> float:
    """Return the seconds by which a recording may differ from its stated duration."""
    return 0.05 * stated + SLACK


def wrong_length(index: Index, row: int, seconds: float, *, is_raw: bool = False) -> Mismatch | None:
    """Return the error for a row that is read whole and lasts this long, unless that fits its line."""
    stated = index.times["duration"].item(row)
    if is_raw and abs(seconds - stated) > margin(stated):
        return Mismatch(
            f"it has no header, and lasts {seconds:,.2f} s at the rate assumed, but its manifest gives {stated:,.2f} s",
            "Pass its true rate as raw_sample_rate=, or columns={'duration': None} if the durations are wrong.",
        )
    if seconds < stated - margin(stated):
        return Mismatch(
            f"it lasts {seconds:,.2f} s, but its manifest gives {stated:,.2f} s",
            "If it is cut short, copy it again. If the durations are wrong, pass columns={'duration': None}.",
        )
    if "described" in index.times and 0 < (described := index.times["described"].item(row)) < seconds - OVERSHOOT:
        return Mismatch(
            f"it lasts {seconds:,.2f} s, but its metadata has a segment of {described:,.2f} s",
            "To cut it, pass columns={'offset': ..., 'end': ...}. To read it whole, pass columns={'offset': None}.",
        )
    return None


def raw_rate(index: Index, row: int, nbytes: int, default: int) -> int:
    """Return the rate of 16-bit audio without a header: its line's, unless its duration only fits the `default`."""
    if "raw_rate" not in index.times or math.isnan(own := index.times["raw_rate"].item(row)):
        return default
    stated = index.times["duration"].item(row)
    return default if abs(nbytes / 2 / default - stated) < abs(nbytes / 2 / own - stated) else int(own)
