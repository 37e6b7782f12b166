"""Redirects, rate limits, proxies, and the spelling of names."""

import base64
import email.utils
import gc
import shutil
import time
import traceback
import types
import urllib.parse
import warnings
import zipfile
from pathlib import Path

import pytest

from tests import internals
from tests.helpers import assert_same
from tests.remote.conftest import join_readers, readers
from tests.remote.services import Mock
from tests.remote.test_services import ROWS, assert_rows, hdf5
from tests.remote.test_speech import tar
from tests.speech.corpus import encode, noise, write_manifest
from torchdata_ext import ConcatHDF5Dataset, DataError, SeqbinAudioDataset

DATA = hdf5()


@pytest.fixture
def redirect(start):
    """A front that sends each request to `front.target` on a store, which has `store.objects`."""
    store = start(Mock(lambda call: call.reply_object(store.objects.get(call.name))))
    front = start(
        Mock(lambda call: call.reply(307, headers={"Location": store.url + front.target}))
    )
    store.objects, front.target = {"/first": DATA}, "/first"
    return front, store


def test_a_redirect_is_kept_until_it_is_refused(redirect):
    front, store = redirect
    dataset = ConcatHDF5Dataset(f"{front.url}/a.h5", "x")
    assert_rows(dataset)
    assert len(front.seen) == 1
    store.objects, front.target = {"/second": DATA}, "/second"
    assert_rows(dataset), assert_rows(dataset)
    assert len(front.seen) == 2


def test_a_redirect_to_a_host_that_has_gone_is_followed_again(start):
    stores = [start(Mock(lambda call: call.reply_object(DATA))) for _ in range(2)]
    front = start(Mock(lambda call: call.reply(302, headers={"Location": f"{stores[0].url}/a"})))
    dataset = ConcatHDF5Dataset(f"{front.url}/a.h5", "x")
    stores.pop(0).answer = lambda call: setattr(call, "close_connection", True)
    assert_rows(dataset)


def test_a_redirect_that_moves_to_other_content_mixes_nothing(redirect):
    front, store = redirect
    old = ConcatHDF5Dataset(f"{front.url}/a.h5", "x")
    store.objects["/second"], front.target = hdf5(1), "/second"
    assert_rows(ConcatHDF5Dataset(f"{front.url}/a.h5", "x"), 1), assert_rows(old)
    del store.objects["/first"]
    with pytest.raises(DataError, match=r"a\.h5 was changed or replaced"):
        old[ROWS]


def test_credentials_stay_with_their_host(redirect):
    front, store = redirect
    headers = {"X-Api-Key": "hush", "Cookie": "hush", "User-Agent": "mine"}
    url = front.url.replace("//", "//me:hush@")
    assert_rows(ConcatHDF5Dataset(f"{url}/a.h5", "x", storage_options={"headers": headers}))
    private = {"X-Api-Key", "Cookie", "Authorization"}
    assert private <= set(front.seen[0].headers)
    assert all(
        private.isdisjoint(one.headers) and one.headers["User-Agent"] == "mine"
        for one in store.seen
    )


def test_credentials_follow_a_redirect_within_their_host(server):
    (server.folder / "a.h5").write_bytes(DATA)
    server.secret = "hush"
    assert_rows(
        ConcatHDF5Dataset(
            f"{server.url}/moved/a.h5", "x", storage_options={"headers": {"X-Key": "hush"}}
        )
    )


def test_no_relative_path_leads_to_another_host(server, start):
    other = start(Mock(lambda call: call.reply_object(encode(noise(99)))))
    write_manifest(
        server.folder / "a.jsonl", [{"audio": f"../{other.url.removeprefix('http://')}/a.wav"}]
    )
    with pytest.raises(FileNotFoundError):
        SeqbinAudioDataset(f"{server.url}/a.jsonl")
    assert not other.seen


@pytest.mark.parametrize(
    ("location", "problem"), [("/a.h5", "more than 10 times"), ("file:///a.h5", "other than")]
)
def test_redirects_that_lead_nowhere(start, location, problem):
    front = start(Mock(lambda call: call.reply(302, headers={"Location": location})))
    with pytest.raises(ConnectionError, match=problem):
        ConcatHDF5Dataset(f"{front.url}/a.h5", "x")


def limited(start, pauses, status, headers, count=1):
    return start(
        Mock(
            lambda call: (
                call.reply(status, b"", headers) if len(pauses) < count else call.reply_object(DATA)
            )
        )
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "200"},
        {"retry-after": "Tue, 01 Jan 2030 00:03:20 GMT", "Date": "Tue, 01 Jan 2030 00:00:00 GMT"},
        {"RateLimit": '"api";r=0;t=200'},
        {"RateLimit": '"day";r=50;t=80000, "minutes";r=0;t=200', "Retry-After": "3"},
        {"RateLimit": "limit=10, remaining=0, reset=200"},
    ],
)
@pytest.mark.parametrize("options", [{}, {"block_size": 0}], ids=["direct", "fsspec"])
def test_a_rate_limit_is_waited_out_with_one_notice(start, pauses, headers, options):
    server = limited(start, pauses, 429, headers, 12)
    with pytest.warns(RuntimeWarning, match=r"Waiting 200 s to read .*a\.h5.*429") as caught:
        assert_rows(ConcatHDF5Dataset(f"{server.url}/a.h5", "x", storage_options=options))
    assert pauses == [200] * 12 and len(caught) == 1


@pytest.mark.parametrize(
    ("status", "headers", "least"),
    [
        (429, {"Retry-After": "2"}, 2),
        (429, {"Retry-After": "soon"}, 0),
        (503, {"RateLimit": '"api";r=9;t=200'}, 0),
    ],
)
def test_a_short_pause_has_no_notice(start, pauses, status, headers, least):
    server = limited(start, pauses, status, headers)
    with warnings.catch_warnings(action="error"):
        ConcatHDF5Dataset(f"{server.url}/a.h5", "x")
    assert len(pauses) == 1 and least <= pauses[0] < least + 1


def test_a_pause_of_a_day_is_refused_at_once(start, pauses):
    server = limited(start, pauses, 429, {"Retry-After": "86400"})
    with pytest.raises(ConnectionError, match="asks for 86,400 s"):
        ConcatHDF5Dataset(f"{server.url}/a.h5", "x")
    assert not pauses and len(server.seen) == 1


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_proxy_gets_its_login_for_reads_listings_and_tunnels(start, monkeypatch, scheme):
    def answer(call):
        if (
            call.headers["Proxy-Authorization"]
            != f"Basic {base64.b64encode(b'me:hush@/').decode()}"
        ):
            return call.reply(407)
        if call.command == "CONNECT":
            return call.reply(502)
        call.reply(200, b'<a href="a.h5">') if call.name == "/" else call.reply_object(DATA)

    proxy, behind = (
        start(Mock(answer)),
        [start(Mock(lambda call: call.reply(404))) for _ in range(2)],
    )
    monkeypatch.delenv("no_proxy"), monkeypatch.delenv("NO_PROXY", raising=False)

    def log_in(password):
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, proxy.url.replace("http://", f"{scheme}me:{password}@"))

    log_in("hush%40%2F")
    assert_rows(ConcatHDF5Dataset(f"{behind[0].url}/", "x"))
    with pytest.raises(ConnectionError, match="502"):
        ConcatHDF5Dataset(f"{behind[0].url}/a.h5".replace("http", "https"), "x")
    log_in("hush")
    for url in (behind[1].url, behind[1].url.replace("http", "https")):
        with pytest.raises(ConnectionError, match="proxy wants a valid login") as raised:
            ConcatHDF5Dataset(f"{url}/a.h5", "x")
        assert "hush" not in str(raised.value)


NAMES = ["F#3", "why?", "what?a=b", "100%", "a b", "a%20b", "a+b", "é;[1]&=", "a\\b"]


def test_a_manifest_means_the_same_files_over_http(server):
    (folder := server.folder / "50% of #1").mkdir()
    for number, name in enumerate(NAMES):
        (folder / f"{name}.wav").write_bytes(encode(noise(300 + number)))
    manifest = write_manifest(folder / "a.jsonl", [{"audio": f"{name}.wav"} for name in NAMES])
    url = f"{server.url}/{urllib.parse.quote(folder.name)}/"
    local = list(SeqbinAudioDataset(manifest, fields=["id"]))
    assert_same(list(SeqbinAudioDataset(f"{url}a.jsonl", fields=["id"])), local)
    assert_same(
        list(SeqbinAudioDataset(shutil.move(manifest, server.folder), root=url, fields=["id"])),
        local,
    )
    spelt = [{"audio": url + urllib.parse.quote(f"{name}.wav")} for name in NAMES]
    for source in (spelt, url, f"{url}*.wav"):
        assert sorted(len(sample["audio"]) for sample in SeqbinAudioDataset(source)) == list(
            range(300, 309)
        )


@pytest.mark.parametrize(
    "target", ["/o/a%2Fb.h5", "/a+b%2B.h5", "/%7Ea%28%3D(.h5?Signature=a%2Bb+c"]
)
def test_a_url_reaches_its_server_with_the_spelling_that_matters(start, target):
    server = start(Mock(lambda call: call.reply_object(DATA if call.path == target else None)))
    assert_rows(ConcatHDF5Dataset(server.url + target, "x"))


@pytest.mark.parametrize("step", [1, -1])
def test_a_url_with_and_without_a_query_are_two_objects(start, step):
    versions = {None: DATA, "1": hdf5(1)}
    server = start(Mock(lambda call: call.reply_object(versions[call.query.get("version")])))
    dataset = ConcatHDF5Dataset([f"{server.url}/a.h5", f"{server.url}/a.h5?version=1"][::step], "x")
    assert_rows(dataset, int(step < 0)), assert_rows(dataset.subset(range(64, 128)), int(step > 0))


def test_an_object_without_a_version_is_cached_for_one_dataset_only(start, tmp_path):
    server = start(Mock(lambda call: call.reply_object(server.data, {})))
    for seed in range(2):
        server.data = hdf5(seed)
        dataset = ConcatHDF5Dataset(f"{server.url}/a.h5", "x", data_cache=tmp_path)
        assert_rows(dataset, seed), server.seen.clear(), assert_rows(dataset, seed)
        assert not server.seen


@pytest.mark.parametrize(
    ("age", "tag", "waits"), [(0, None, 1), (0, "{:x}-9", 1), (0, "hash", 0), (1, None, 0)]
)
def test_a_version_that_is_the_current_second_is_waited_out(start, monkeypatch, age, tag, waits):
    now, slept = int(time.time()), []
    dates = {"Date": now, "Last-Modified": now - age}
    headers = {name: email.utils.formatdate(value, usegmt=True) for name, value in dates.items()}
    if tag is not None:
        headers["ETag"] = f'"{tag.format(now)}"'
    internals.replace(monkeypatch, http_clock=types.SimpleNamespace(sleep=slept.append))
    assert_rows(
        ConcatHDF5Dataset(
            f"{start(Mock(lambda call: call.reply_object(DATA, headers))).url}/a.h5", "x"
        )
    )
    assert slept == [1] * waits


MISTAKES = {
    "a Path": lambda url: ConcatHDF5Dataset(Path(url)),
    "a resolved Path": lambda url: ConcatHDF5Dataset([Path(url).resolve()]),
    "speech": lambda url: SeqbinAudioDataset(Path(url)),
    "root": lambda url: SeqbinAudioDataset([{"audio": "a.wav"}], root=Path(url)),
    "data_cache": lambda url: ConcatHDF5Dataset("a.h5", data_cache=url),
    "data_cache as a Path": lambda url: ConcatHDF5Dataset("a.h5", data_cache=Path(url)),
    "index_cache": lambda url: SeqbinAudioDataset("a.wav", index_cache=url),
    "index_cache as a Path": lambda url: SeqbinAudioDataset("a.wav", index_cache=Path(url)),
    "another scheme": lambda url: ConcatHDF5Dataset(url.replace("http", "memory")),
    "an unknown scheme": lambda url: ConcatHDF5Dataset(
        url.replace("http", "htpp").partition("?")[0]
    ),
    "a bare slash in the password": lambda url: ConcatHDF5Dataset(url.replace("hush@", "hush/1@")),
    "a header": lambda url: ConcatHDF5Dataset(
        url, storage_options={"headers": {"X-Key": "hush\n"}}
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_misplaced_url_is_refused_without_its_secrets(server, tmp_path, monkeypatch, mistake):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, TypeError)) as raised:
        MISTAKES[mistake](f"{server.url}/a.h5?sig=hush".replace("//", "//me:hush@"))
    assert "hush" not in told(raised.value) and [path.name for path in tmp_path.iterdir()] == [
        "served"
    ]
    if mistake in ("a Path", "speech"):
        assert "as a string" in str(raised.value)


def told(error):
    """Return what a traceback shows, without the lines of source."""
    return "".join(
        part for part in traceback.format_exception(error) if not part.startswith("  File")
    )


def test_a_local_folder_may_be_named_like_a_scheme(tmp_path):
    (tmp_path / "http:").mkdir()
    (tmp_path / "http:/a.h5").write_bytes(DATA)
    assert_rows(ConcatHDF5Dataset(tmp_path / "http:/a.h5", "x"))


def test_the_signed_archive_of_a_manifest_keeps_its_secrets(server, tmp_path, monkeypatch):
    internals.replace(monkeypatch, store_index_after=0)
    tar(server.folder / "a.tar", {"u.wav": encode(noise(500))})
    server.secret = "hush"
    manifest = write_manifest(
        tmp_path / "a.jsonl", [{"audio": f"tar:{server.url}/a.tar?sig=hush#u.wav"}]
    )
    for _ in range(2):
        dataset = SeqbinAudioDataset(manifest, index_cache=tmp_path / "kept")
        assert len(dataset[0]["audio"]) == 500
    assert not [
        path for path in (tmp_path / "kept").rglob("*.index") if b"hush" in path.read_bytes()
    ]
    server.secret = "another"
    with pytest.raises(PermissionError, match=r"a\.tar") as raised:
        dataset[0]
    assert "hush" not in told(raised.value)


def test_a_chain_keeps_its_secrets(server, tmp_path, monkeypatch):
    internals.replace(monkeypatch, store_index_after=0)
    with zipfile.ZipFile(server.folder / "a.zip", "w") as archive:
        archive.writestr("inner/a.h5", DATA)
    server.secret = "hush"
    for path in ("inner/a.h5", "*/*.h5"):
        dataset = ConcatHDF5Dataset(
            f"zip://{path}::{server.url}/a.zip?sig=hush", "x", index_cache=tmp_path / "kept"
        )
        assert dataset[3].shape == (2500,)
        assert [one.file for one in dataset.sources] == [f"zip://inner/a.h5::{server.url}/a.zip"]
    stored = [path.read_bytes() for path in (tmp_path / "kept").rglob("*.index")]
    assert stored and not [data for data in stored if b"hush" in data]


@pytest.mark.parametrize("cause", ["idle", "dropped"])
def test_the_threads_end(server, monkeypatch, cause):
    gc.collect(), join_readers()
    earlier = set(readers())  # Another test's may still be waiting for a silent server.
    internals.replace(monkeypatch, idle_thread_seconds=0.001 if cause == "idle" else 600)
    (server.folder / "a.h5").write_bytes(DATA)
    urls = [f"{server.url}/a.h5", f"{server.url}/moved/a.h5"]
    dataset = ConcatHDF5Dataset(urls, "x")
    for _ in range(5):
        assert_rows(dataset)
    if cause == "dropped":
        assert set(readers()) - earlier
        del dataset
        gc.collect()
    join_readers()
    assert not set(readers()) - earlier
