"""Hugging Face's Arrow files into padded batches, beside the same utterances in tar archives."""

import io
import json
import tarfile
from pathlib import Path

import soundfile
import torch

from benchmarks.baselines import recipes
from benchmarks.workloads import speech
from benchmarks.workloads.base import loading
from torchdata_ext import DataLoader, PadCollate, SeqbinAudioDataset

SHARDS = 4
BATCH_ROWS = 100  # As `datasets` writes audio.


def shards_of(lines):
    step = -(-len(lines) // SHARDS)
    return enumerate(lines[first : first + step] for first in range(0, len(lines), step))


def write_arrow(lines, folder):
    import pyarrow

    for number, own in shards_of(lines):
        audio = [{"bytes": Path(line["file"]).read_bytes(), "path": line["file"]} for line in own]
        table = pyarrow.table({"audio": audio, "text": [line["text"] for line in own]})
        with pyarrow.ipc.new_stream(str(folder / f"{number}.arrow"), table.schema) as writer:
            writer.write_table(table, BATCH_ROWS)


def write_tars(lines, folder):
    for number, own in shards_of(lines):
        with tarfile.open(folder / f"{number}.tar", "w") as archive:
            for line in own:
                path, text = Path(line["file"]), line["text"].encode()
                archive.add(path, path.name)
                member = tarfile.TarInfo(f"{path.stem}.txt")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text))


class MappedRows:
    """This reads a row as `datasets` does, from a mapped table, and decodes it with soundfile."""

    def __init__(self, folder):
        import pyarrow

        files = [pyarrow.memory_map(str(path)) for path in sorted(folder.iterdir())]
        self.table = pyarrow.concat_tables(pyarrow.ipc.open_stream(one).read_all() for one in files)

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        (row,) = self.table.slice(index, 1).to_pylist()
        audio, _ = soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")
        return torch.from_numpy(audio), row["text"]


class ArrowWav(speech.Wav):
    title, count = "Speech: wav in Arrow files", 800

    def __init__(self, folder):
        super().__init__(folder)
        lines = list(map(json.loads, self.manifest.read_text().splitlines()))
        self.arrow = self.files("wav-in-arrow", lambda to: write_arrow(lines, to))
        self.tars = self.files("wav-in-tars", lambda to: write_tars(lines, to))

    def reading(self, name, source):
        return loading(
            name,
            DataLoader,
            SeqbinAudioDataset(source),
            normalise=lambda batch: {key: batch[key] for key in batch if key != "sample_rate"},
            batch_sampler=self.batches,
            collate_fn=PadCollate(),
        )

    def ours(self):
        return self.reading("torchdata_ext", self.arrow)

    def usual(self):
        return self.through_torch(
            "pyarrow and soundfile", MappedRows(self.arrow), recipes.pad_audio
        )

    def experts(self):
        return [self.reading("torchdata_ext, from tars", self.tars)]
