"""The stored format of a sampler's state: its header, and the check that a state fits the sampler
that loads it.
"""

import hashlib
from typing import Any

import numpy as np

_FORMAT = "torchdata_ext.sampler"
_VERSION = 3

_SINCE_VERSION_3 = {"two lengths": False, "cost": False, "mix": False, "even": True}
"""Options that an identity names only if they are in use, with the value that their absence stands
for.
"""

Identity = dict[str, str | float | None]
"""What a state must share with the sampler that loads it, by name. A string is a `fingerprint`."""


def fingerprint(numbers: Any) -> str:
    """Return a short hash of the numbers in a 1-D array, whatever their dtype and the platform."""
    array, digest = np.asarray(numbers), hashlib.sha256()
    digest.update(len(array).to_bytes(8, "little"))
    for start in range(0, len(array), 1 << 18):  # In pieces, to bound memory.
        digest.update(np.ascontiguousarray(array[start : start + (1 << 18)], "<f8").data)
    return digest.hexdigest()[:16]


def _differences(saved: Identity, ours: Identity) -> list[str]:
    saved, ours = ({**_SINCE_VERSION_3, **identity} for identity in (saved, ours))
    # A state of version 1, or a sampler unpickled from release 0.1, knows less about itself.
    names = [name for name in ours if name in saved and saved[name] != ours[name]]
    hashed = [name for name in names if isinstance(ours[name], str)]
    options = [
        f"{name} was {saved[name]!r} and is now {ours[name]!r}"
        for name in names
        if name not in hashed
    ]
    # Later ones follow from the first.
    return options + [f"the {name} differ" for name in hashed[:1]]


def header(kind: str, identity: Identity, counts: tuple[int, int]) -> dict[str, Any]:
    """Return the entries that every state begins with.

    `counts` are the batches and samples of an epoch.
    """
    batches, samples = counts
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "sampler": kind,
        "plan": identity.copy(),
        "counts": [int(batches), int(samples)],
    }


def check(state: dict[str, Any], kind: str, identity: Identity, counts: tuple[int, int]) -> None:
    """Raise a `ValueError` that says why, unless the state is from a sampler with this kind,
    identity and counts.
    """
    version = state.get("version")
    if state.get("format") != _FORMAT or not isinstance(version, int) or version < 1:
        raise ValueError(
            f"This is not a sampler state: its format is {state.get('format')!r}, not {_FORMAT!r}."
        )
    if version > _VERSION:
        raise ValueError(
            f"This sampler state has format version {version}, and this release reads up to "
            f"{_VERSION}. Upgrade torchdata_ext."
        )
    if state.get("sampler", kind) != kind:
        raise ValueError(f"The state doesn't fit this {kind}: it is from a {state['sampler']}.")
    reasons = _differences(state.get("plan", {}), identity)
    if (saved_counts := tuple(state["counts"])) != counts:
        reasons.append(
            "it had {} batches of {} samples, and now has {} of {}".format(*saved_counts, *counts)
        )
    if reasons:
        raise ValueError(
            f"The state doesn't fit this sampler: {'; '.join(reasons)}. Build the sampler with the "
            "data and options that it had then, or leave the state out and call set_epoch to start "
            "an epoch afresh."
        )
