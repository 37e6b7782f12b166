"""The installed miniaudio still has the functions of dr_flac that we call."""

import miniaudio
import numpy as np
import pytest

from tests.speech.corpus import decode, encode, noise
from torchdata_ext.compat import dr_flac


@pytest.mark.parametrize("name", dr_flac.NAMES)
def test_miniaudio_exposes(name):
    assert callable(getattr(miniaudio.lib, name))


@pytest.mark.parametrize(
    ("wanted", "outcome"), [(400, (400, True)), (500, (500, False)), (600, (500, False))]
)
def test_decoding_counts_what_is_there(wanted, outcome):
    entry, out = encode(noise(500, 2), format="FLAC"), np.empty((wanted, 2), np.float32)
    assert dr_flac.decode(entry, wanted, out) == outcome
    np.testing.assert_array_equal(out[:400], decode(entry).T[:400])
    assert dr_flac.decode(entry[4:], wanted, out) is None
