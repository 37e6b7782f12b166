"""A listing is whole, or it is an error."""

import io
import tarfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests import internals
from tests.remote.services import Mock
from tests.remote.test_services import assert_rows, hdf5
from tests.speech.corpus import encode, noise
from torchdata_ext import ConcatHDF5Dataset, SeqbinAudioDataset

ROUTES = pytest.mark.parametrize("options", [{}, {"block_size": 0}], ids=["direct", "fsspec"])


@pytest.fixture
def site(start, monkeypatch):
    """A site with two speakers. `site.faults` has what the next requests for a path get."""

    def answer(call):
        if site.faults.get(call.name):
            fault = site.faults[call.name].pop()
            if fault == "hang up":
                call.close_connection = True
            elif fault == "cut":
                call.close_connection = True
                call.reply(200, b"<html>", {"Content-Length": 99})
            elif fault == "log in":
                call.reply(302, headers={"Location": "/login"})
            else:
                call.reply(fault)
        elif call.name in site.pages:
            call.reply(
                200, "".join(f'<a href="{link}">x</a>' for link in site.pages[call.name]).encode()
            )
        else:
            call.reply_object(site.files.get(call.name))

    internals.replace(monkeypatch, attempts=3)
    site = start(Mock(answer))
    site.faults = {}
    site.pages = {
        "/c/": ["ann/", "bob/"],
        "/c/ann/": ["1.wav"],
        "/c/bob/": ["2.wav", "b.trans.txt"],
        "/login": [],
    }
    site.files = {"/c/ann/1.wav": encode(noise(100)), "/c/bob/2.wav": encode(noise(200))}
    site.files["/c/bob/b.trans.txt"] = b"2 SAID\n"
    return site


@ROUTES
@pytest.mark.parametrize("source", ["/c/", "/c/*/*.wav", "/c/**/*.wav"])
@pytest.mark.parametrize("fault", ["hang up", "cut", 503])
def test_a_listing_is_tried_again_and_then_named(site, source, fault, options):
    site.pages["/c/bob/"].pop()
    site.faults["/c/bob/"] = [fault] * 2
    assert len(SeqbinAudioDataset(site.url + source, storage_options=options)) == 2
    site.faults["/c/bob/"] = [fault] * 99
    with pytest.raises((ConnectionError, ValueError), match="c/bob/ could not be read"):
        SeqbinAudioDataset(site.url + source, storage_options=options)


@pytest.mark.parametrize("source", ["/c/", "/c/*/*.wav"])
@pytest.mark.parametrize("fault", [403, 404, 405, "log in"])
def test_a_subfolder_that_is_refused_is_named(site, source, fault):
    site.faults["/c/bob/"] = [fault] * 99
    with pytest.raises(OSError, match="c/bob"):
        SeqbinAudioDataset(site.url + source)
    assert len(SeqbinAudioDataset(f"{site.url}/c/a*/*.wav")) == 1


@ROUTES
@pytest.mark.parametrize("path", ["/c/bob/", "/c/bob/b.trans.txt"])
def test_an_outage_does_not_pass_for_a_missing_transcript(site, path, options):
    assert (
        SeqbinAudioDataset(f"{site.url}/c/bob/2.wav", storage_options=options)[0]["text"] == "SAID"
    )
    site.faults[path] = [503] * 99
    with pytest.raises(ConnectionError, match="503"):
        SeqbinAudioDataset(f"{site.url}/c/bob/2.wav", storage_options=options)


@ROUTES
def test_links_are_read_as_a_browser_reads_them(site, options):
    links = ["./1.wav", "1.wav?download=1", "/c/ann/3.wav", f"{site.url}/c/ann/4%20.wav", "._1.wav"]
    site.pages["/c/ann/"] = [*links, "?C=N;O=D", "#top", "../", "../bob/2.wav", "/"]
    site.files |= {"/c/ann/3.wav": encode(noise(300)), "/c/ann/4 .wav": encode(noise(400))}
    dataset = SeqbinAudioDataset(f"{site.url}/c/ann/", fields=["id"], storage_options=options)
    assert [(sample["id"], len(sample["audio"])) for sample in dataset] == [
        ("1", 100),
        ("3", 300),
        ("4 ", 400),
    ]


@pytest.mark.parametrize("source", ["", "/*/*.wav", "/**"])
@pytest.mark.parametrize("error", [PermissionError, ConnectionResetError, OSError])
def test_a_file_system_that_is_walked_leaves_no_folder_out(tmp_path, monkeypatch, source, error):
    def ls(self, path, *arguments, **options):
        if path.endswith("bob"):
            raise error(path)
        return original(self, path, *arguments, **options)

    for speaker in ("ann", "bob"):
        fsspec.filesystem("memory").pipe(f"{tmp_path}/{speaker}/1.wav", encode(noise(100)))
    assert len(SeqbinAudioDataset(f"memory:/{tmp_path}{source}")) == 2
    original = MemoryFileSystem.ls
    monkeypatch.setattr(MemoryFileSystem, "ls", ls)
    with pytest.raises(OSError, match="bob"):
        SeqbinAudioDataset(f"memory:/{tmp_path}{source}")


def test_a_client_with_one_position_is_not_shared_by_threads(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        (member := tarfile.TarInfo("a.h5")).size = len(data := hdf5())
        archive.addfile(member, io.BytesIO(data))
    dataset = ConcatHDF5Dataset("tar://a.h5", "x", storage_options={"fo": str(tmp_path / "a.tar")})
    for _ in range(20):
        assert_rows(dataset)
