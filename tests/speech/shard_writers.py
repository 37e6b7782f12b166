"""Shards as other tools write them.

`python -m tests.speech.shard_writers FOLDER` made those in tests/fixtures.
"""

import io
import sys
import tarfile
from pathlib import Path

from tests.speech.corpus import decode, encode, noise

WAVS = [encode(noise(400 + 80 * k, seed=k), 8000) for k in range(3)]
AUDIO = [decode(data)[0] for data in WAVS]
TEXTS = ["zero día", "one", "two"]


def write_tar(path, files, mode="w", **options):
    with tarfile.open(path, mode, **options) as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def lhotse_cuts(folder):
    import lhotse

    cuts = []
    for k, data in enumerate(WAVS):
        (folder / f"u{k}.wav").write_bytes(data)
        cut = lhotse.Recording.from_file(folder / f"u{k}.wav").to_cut()
        cut.supervisions = [
            lhotse.SupervisionSegment(
                f"s{k}", f"u{k}", 0, cut.duration, text=TEXTS[k], speaker=f"p{k}"
            )
        ]
        cuts.append(cut)
    return lhotse.CutSet.from_cuts(cuts)


def write_shar(folder):
    folder.mkdir()
    lhotse_cuts(folder).to_shar(folder, fields={"recording": "wav"}, shard_size=2)
    for path in folder.glob("*.wav"):
        path.unlink()


def write_webdataset(folder):
    import webdataset

    folder.mkdir()
    with webdataset.ShardWriter(str(folder / "part-%02d.tar"), maxcount=2, verbose=0) as writer:
        for k, data in enumerate(WAVS):
            writer.write(
                {"__key__": f"u{k}", "wav": data, "txt": TEXTS[k], "json": {"speaker": f"p{k}"}}
            )


def write_hugging_face(folder):
    import datasets

    audio = [{"bytes": data, "path": f"u{k}.wav"} for k, data in enumerate(WAVS)]
    rows = datasets.Dataset.from_dict(
        {"audio": audio, "sentence": TEXTS, "speaker": ["p0", "p1", "p2"]}
    )
    rows.cast_column("audio", datasets.Audio()).to_parquet(
        folder / "data/train-00000-of-00001.parquet"
    )


if __name__ == "__main__":
    for name, write in (
        ("shar", write_shar),
        ("webdataset", write_webdataset),
        ("parquet", write_hugging_face),
    ):
        write(Path(sys.argv[1]) / name)
