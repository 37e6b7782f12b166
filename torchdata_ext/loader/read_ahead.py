"""How many batches each worker is given ahead, when the user hasn't said."""

USUAL = 2
"""torch's number."""

DEEP = 8
"""The number for cheap batches. With fewer, a worker runs dry and sleeps between them, and waking it costs as much."""


def is_cheap(seconds: float, nbytes: float) -> bool:
    """Whether batches that take this long to load, and are this large, should be read further ahead."""
    return seconds < 2e-3 and nbytes < 1 << 17
