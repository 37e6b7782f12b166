"""Noises and rooms by URL, against the same files on disk."""

import pytest
import torch

from tests.helpers import assert_same
from tests.speech.test_acoustics import RATE, echo, hiss, through, written
from torchdata_ext import AddNoise, Reverb, SeqbinAudioDataset
from torchdata_ext.cli.main import main


def results(effect):
    torch.manual_seed(0)
    return [through(effect, hiss(RATE)) for _ in range(4)]


@pytest.mark.parametrize("source", ["loose/", "packed/"])
@pytest.mark.parametrize("kind", [AddNoise, Reverb])
def test_they_are_the_same_and_a_cache_spares_the_server(server, tmp_path, kind, source):
    for k in range(3):
        written(server.folder / f"loose/{k}.flac", echo(9000 * (k + 1), seed=k), 22_050)
    main(["pack", str(server.folder / "loose"), str(server.folder / "packed")])
    expected = results(kind(server.folder / source, p=1))
    assert_same(results(kind(f"{server.url}/{source}", p=1)), expected)
    cached = kind(SeqbinAudioDataset(f"{server.url}/{source}", data_cache=tmp_path / "kept"), p=1)
    assert_same(results(cached), expected)
    server.log.clear()
    assert_same(results(cached), expected)
    assert not server.log


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_only_pieces_of_a_long_noise_are_fetched(server, suffix):
    path = written(server.folder / f"n.{suffix}", hiss(240 * RATE))
    effect = AddNoise(f"{server.url}/{path.name}", p=1)
    assert_same(results(effect), results(AddNoise(path, p=1)))
    assert sum(server.fetched()) < path.stat().st_size / 5
