"""Arrow files and array fields by URL, against the same files on disk."""

import json

import pytest

from tests.helpers import assert_same
from tests.speech.test_arrays import CODES, FORMS, check, write
from tests.speech.test_arrow import FILES, write_arrow
from torchdata_ext import DataLoader, PadCollate, SeqbinAudioDataset


@pytest.mark.parametrize("with_audio", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_arrays_over_http(server, form, with_audio):
    write(server.folder, form, with_audio)
    check(f"{server.url}/{form}", with_audio)


def test_a_saved_dataset_over_http(server):
    write_arrow(server.folder / "a.arrow", {"audio": FILES, "x": [one.tolist() for one in CODES]})
    state = {"_data_files": [{"filename": "a.arrow"}]}
    (server.folder / "state.json").write_text(json.dumps(state))
    batches = []
    for top in (server.url, server.folder):
        dataset = SeqbinAudioDataset(f"{top}/", array_fields=["x"])
        batches.append(list(DataLoader(dataset, 2, collate_fn=PadCollate(), num_workers=1)))
    assert_same(*batches)
