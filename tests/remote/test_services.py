"""Each service's rules, with its real client against a mock."""

import datetime
import io
import pickle
import traceback

import h5py
import numpy as np
import pytest

from tests.remote import services
from tests.speech.corpus import encode, noise
from torchdata_ext import ConcatHDF5Dataset, DataError, DataLoader, SeqbinAudioDataset

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*read through fsspec")]

ROWS = list(range(0, 64, 2))


def table(seed=0):
    return np.random.default_rng(seed).random((64, 2500))


def hdf5(seed=0):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["x"] = table(seed)
    return buffer.getvalue()


def assert_rows(dataset, seed=0):
    assert np.array_equal(dataset[ROWS], table(seed)[ROWS])


@pytest.fixture
def hub(start):
    hub = start(services.Hub("hf_dummy"))
    hub.commit({"a.h5": hdf5(), "more/b.h5": hdf5(1), "more/deep/c #?%41.h5": hdf5(2)})
    return hub


def from_hub(hub, path="/a.h5", **options):
    return ConcatHDF5Dataset(
        f"hf://datasets/o/d{path}", "x", storage_options=hub.options, index_cache=False, **options
    )


def test_the_hub_gives_only_the_rows_and_is_asked_once_for_a_file(hub):
    dataset = from_hub(hub)
    hub.seen.clear(), hub.store.seen.clear()
    assert_rows(dataset)
    assert not hub.seen and hub.store.sent() == table()[ROWS].nbytes
    hub.epoch += 1
    assert_rows(dataset)
    assert [one.method for one in hub.seen] == ["HEAD"]
    assert not [one for one in hub.store.seen if "Authorization" in one.headers]


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_workers_read_the_commit_that_was_opened_without_the_api(hub, context):
    dataset = from_hub(hub)
    hub.commit({"a.h5": hdf5(7)}), hub.seen.clear()
    batches = list(DataLoader(dataset, 32, num_workers=1, multiprocessing_context=context))
    assert np.array_equal(np.concatenate(batches), table())
    assert len(hub.seen) == 1 and not hub.api_calls()
    assert_rows(pickle.loads(pickle.dumps(dataset)))
    assert_rows(from_hub(hub), 7)


@pytest.mark.parametrize(
    ("path", "seeds"),
    [
        ("", [0]),
        ("/more", [1]),
        ("/*/*.h5", [1]),
        ("/**/*.h5", [0, 1, 2]),
        ("/more/deep/", [2]),
        ("@main/a.h5", [0]),
    ],
)
def test_folders_and_globs_of_the_hub(hub, path, seeds):
    assert np.array_equal(from_hub(hub, path)[:], np.concatenate(list(map(table, seeds))))


@pytest.mark.parametrize("spelling", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet"])
def test_revisions_of_the_hub(hub, spelling):
    hub.commit({"a.h5": hdf5(5)}, "refs/convert/parquet")
    assert_rows(from_hub(hub, f"@{spelling}/*.h5"), 5)


def test_a_corpus_on_the_hub_opens_in_a_few_calls(hub):
    sounds = {f"clips/{k}.wav": encode(noise(900 + k, seed=k)) for k in range(30)}
    hub.commit(
        {
            **sounds,
            "list.csv": "".join(["path,text\n", *(f"{name},x\n" for name in sounds)]).encode(),
        }
    )
    dataset = SeqbinAudioDataset("hf://datasets/o/d/list.csv", storage_options=hub.options)
    assert [len(sample["audio"]) for sample in dataset] == list(range(900, 930))
    assert len(hub.api_calls()) <= 5


def test_the_data_cache_outlasts_a_commit_to_other_files(hub, tmp_path):
    assert_rows(from_hub(hub, data_cache=tmp_path))
    hub.commit({"README.md": b"News"}), hub.store.seen.clear()
    assert_rows(from_hub(hub, data_cache=tmp_path))
    assert not hub.store.seen
    hub.commit({"a.h5": hdf5(3)})
    assert_rows(from_hub(hub, data_cache=tmp_path), 3)


def test_the_client_of_the_hub_reads_what_we_cant_at_the_same_commit(hub):
    dataset, answer = from_hub(hub), hub.store.answer
    hub.store.answer = lambda call: (
        call.reply(400) if call.headers["Accept-Encoding"] == "identity" else answer(call)
    )
    hub.commit({"a.h5": hdf5(7)}), hub.store.seen.clear()
    with pytest.warns(RuntimeWarning, match="read through fsspec"):
        assert_rows(dataset)
    assert hub.store.sent() == table()[ROWS].nbytes


def test_a_bucket_of_the_hub_gives_only_the_rows_and_never_mixed_ones(start):
    def answer(call):
        if "/resolve/" in call.name:
            return call.reply_object(server.data)
        if "/tree" in call.name:
            entry = {
                "type": "file",
                "path": "a.h5",
                "size": len(server.data),
                "xetHash": services.digest(server.data),
            }
            return call.reply(200, [entry])
        call.reply(
            200,
            {
                "id": "o/b",
                "private": False,
                "createdAt": "2030-01-01T00:00:00Z",
                "size": 1,
                "totalFiles": 1,
            },
        )

    server = start(services.Mock(answer))
    server.data = hdf5()
    dataset = ConcatHDF5Dataset(
        "hf://buckets/o/b/a.h5", "x", storage_options={"endpoint": server.url, "token": False}
    )
    server.seen.clear()
    assert_rows(dataset)
    assert sum(one.nbytes for one in server.seen if "/resolve/" in one.path) == table()[ROWS].nbytes
    server.data = hdf5(1)
    with pytest.raises(DataError, match="changed or replaced"):
        dataset[0]


def test_what_the_hub_refuses_is_named(hub):
    for path in ("/absent.h5", "@absent/a.h5", "/absent/*.h5"):
        with pytest.raises(FileNotFoundError, match="absent"):
            from_hub(hub, path)
    dataset, hub.token = from_hub(hub), "another"
    hub.epoch += 1
    for read in (lambda: dataset[0], lambda: from_hub(hub)):
        with pytest.raises(PermissionError, match=r"401.*o/d/a\.h5") as raised:
            read()
        assert "hf_dummy" not in "".join(traceback.format_exception(raised.value))


@pytest.fixture
def gcs(start):
    from google.oauth2.credentials import Credentials

    gcs = start(services.Gcs())
    token = Credentials("dummy-token", expiry=datetime.datetime(2999, 1, 1))
    gcs.options = {"endpoint_url": gcs.url, "token": token, "project": "mine"}
    for seed, name in enumerate(["a.h5", "more/b.h5", "more/deep/c #1.h5"]):
        gcs.put(name, hdf5(seed))
    return gcs


@pytest.mark.parametrize("payer", [False, True])
def test_a_read_from_gcs_is_one_pinned_request(gcs, payer):
    dataset = ConcatHDF5Dataset(
        "gs://b/a.h5", "x", storage_options={**gcs.options, "requester_pays": payer}
    )
    gcs.seen.clear()
    assert_rows(dataset)
    expected = {"alt": "media", "generation": gcs.objects["a.h5"]} | (
        {"userProject": "mine"} if payer else {}
    )
    assert [one.query for one in gcs.seen] == [expected] * len(ROWS)
    assert gcs.sent() == table()[ROWS].nbytes


def test_gcs_never_gives_another_generation(gcs):
    dataset = ConcatHDF5Dataset("gs://b/a.h5", "x", storage_options=gcs.options)
    gcs.put("a.h5", hdf5(9))
    with pytest.raises(DataError, match=r"a\.h5 was changed or replaced"):
        dataset[3]
    gcs.is_versioned = True
    assert_rows(dataset)
    answer = gcs.answer
    # As an emulator might.
    gcs.answer = lambda call: (call.query.pop("generation", None), answer(call))
    with pytest.raises(DataError, match=r"a\.h5 was changed or replaced"):
        dataset[3]


@pytest.fixture
def s3(start):
    s3 = start(services.S3())
    s3.objects = {
        name: hdf5(seed) for seed, name in enumerate(["a.h5", "more/b.h5", "more/deep/c #1.h5"])
    }
    return s3


@pytest.mark.parametrize("scheme", ["gs", "s3"])
@pytest.mark.parametrize(
    ("path", "seeds"),
    [
        ("more", [1]),
        ("*.h5", [0]),
        ("m*/b*", [1]),
        ("*/*/*.h5", [2]),
        ("**/*.h5", [0, 1, 2]),
        ("*/b.h5", [1]),
    ],
)
def test_folders_and_globs_of_buckets(request, scheme, path, seeds):
    mock = request.getfixturevalue({"gs": "gcs", "s3": "s3"}[scheme])
    dataset = ConcatHDF5Dataset(f"{scheme}://b/{path}", "x", storage_options=mock.options)
    assert np.array_equal(dataset[:], np.concatenate(list(map(table, seeds))))


@pytest.mark.parametrize(
    "options",
    [{"client_kwargs": {"region_name": "eu-west-1"}}, {}, {"requester_pays": True}],
    ids=["region", "no region", "requester pays"],
)
def test_a_read_from_s3_is_one_request_of_version_4(s3, options):
    opened = ConcatHDF5Dataset("s3://b/a.h5", "x", storage_options=s3.options | options)
    for dataset in (opened, pickle.loads(pickle.dumps(opened))):
        s3.seen.clear()
        assert_rows(dataset)
        assert [(one.query["X-Amz-Algorithm"], one.status) for one in s3.seen] == [
            ("AWS4-HMAC-SHA256", 206)
        ] * 32


def test_a_bucket_that_refuses_signed_urls_is_read_with_a_warning(s3):
    s3.takes_signed_urls = False
    with pytest.warns(RuntimeWarning, match="read through fsspec.*403") as caught:
        dataset = ConcatHDF5Dataset("s3://b/a.h5", "x", storage_options=s3.options)
        assert_rows(dataset)
    assert len(caught) == 1 and "Signature" not in str(caught[0].message)
    s3.objects["a.h5"] = hdf5(4)
    with pytest.raises(DataError, match="changed or replaced"):
        dataset[0]


def test_a_denied_prefix_of_s3_is_not_left_out(s3):
    s3.objects["other/d.h5"] = hdf5(3)
    s3.denied.add("more/")
    with pytest.raises(PermissionError, match="s3://b/more"):
        ConcatHDF5Dataset("s3://b/*/*.h5", "x", storage_options=s3.options)
    assert_rows(ConcatHDF5Dataset("s3://b/[o]*/*.h5", "x", storage_options=s3.options), 3)
