"""S3's listing and signing, on moto."""

import secrets

import numpy as np
import pytest

from tests import internals
from tests.hdf5.files import write
from tests.helpers import assert_same
from tests.remote.test_speech import batches, lay_out
from torchdata_ext import ConcatHDF5Dataset, DataError, DataLoader, SeqbinAudioDataset

pytestmark = pytest.mark.slow


@pytest.fixture
def upload(moto, tmp_path):
    """`upload()` copies the test's folder into its bucket, and returns that bucket's URL."""
    import s3fs

    system, bucket = s3fs.S3FileSystem(skip_instance_cache=True, **moto), secrets.token_hex(8)
    system.mkdir(bucket)

    def copy():
        for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
            system.pipe_file(f"{bucket}/{path.relative_to(tmp_path)}", path.read_bytes())
        return f"s3://{bucket}"

    return copy


def test_each_kind_of_speech_source(moto, upload, tmp_path):
    sources, bucket = lay_out(tmp_path), upload()
    for source in [*sources, "libri", "libri/**/*.flac"]:
        remote = SeqbinAudioDataset(f"{bucket}/{source}", storage_options=moto, fields=["id"])
        assert_same(
            batches(remote), batches(SeqbinAudioDataset(f"{tmp_path}/{source}", fields=["id"]))
        )


@pytest.mark.filterwarnings("ignore:.*read through fsspec")
@pytest.mark.parametrize("signing", ["works", "is impossible", "is refused"])
def test_reads_are_pinned_whether_signed_or_not(moto, upload, tmp_path, monkeypatch, signing):
    through_fsspec = internals.spy(monkeypatch, "read_through_fsspec")
    if signing != "works":
        wrong = f"{moto['endpoint_url']}/no-such-bucket/x?Signature=hush"
        monkeypatch.setattr(
            "s3fs.S3FileSystem.sign", lambda *_, **__: None if signing == "is impossible" else wrong
        )
    for k in range(2):
        write(tmp_path / f"{k}.h5", x=np.random.default_rng(k).random((6, 3000)))
    bucket, local = upload(), ConcatHDF5Dataset(tmp_path, "x")
    for source in (bucket, f"{bucket}/", f"{bucket}/?.h5"):
        dataset = ConcatHDF5Dataset(source, "x", storage_options=moto)
        assert_same(dataset[[11, 0, 4]], local[[11, 0, 4]])
    assert bool(through_fsspec) == (signing != "works")
    assert_same(list(DataLoader(dataset, 4, num_workers=2)), list(DataLoader(local, 4)))
    write(tmp_path / "1.h5", x=np.zeros((6, 3000))), upload()
    with pytest.raises(DataError, match=f"{bucket}/1.h5 was changed or replaced"):
        dataset[11]
    with pytest.raises(FileNotFoundError, match=f"{bucket}/2.h5"):
        ConcatHDF5Dataset(f"{bucket}/2.h5", storage_options=moto)
