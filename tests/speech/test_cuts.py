"""lhotse's transformed cuts, its pairs of manifests and its stored arrays, beside lhotse itself."""

import json

import numpy as np
import pytest
import soundfile

from torchdata_ext import DataError, DataLoader, PadCollate, SeqbinAudioDataset
from torchdata_ext.cli.main import main

lhotse = pytest.importorskip("lhotse")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests.speech.test_cuts")


def recording(folder, name="call", rate=22_050, seconds=2, channels=2):
    """Low tones, on which any two resamplers agree, and which show a shift of one sample."""
    times = np.arange(rate * seconds)[:, None] / rate
    tones = np.sin(2 * np.pi * times * (400 + 77 * np.arange(channels))) * np.sin(3 * times)
    soundfile.write(folder / f"{name}.wav", tones / 2, rate)
    return lhotse.Recording.from_file(folder / f"{name}.wav")


def said(name, start, seconds, channel=0, of="call"):
    return lhotse.SupervisionSegment(name, of, start, seconds, channel, name, speaker=f"p{channel}")


def assert_close(ours, cut):
    theirs = cut.load_audio()[0]
    assert ours.shape == theirs.shape
    assert np.abs(ours.numpy() - theirs)[100:-100].max() < 0.003


CHANGES = [
    lambda cuts: cuts.perturb_speed(0.9),
    lambda cuts: cuts.perturb_speed(1.1),
    lambda cuts: cuts.resample(16_000),
    lambda cuts: cuts.resample(8000).perturb_speed(1.1),
    lambda cuts: cuts.perturb_speed(0.9).resample(16_000),
    lambda cuts: cuts.perturb_speed(1.1).perturb_speed(0.9),
]


@pytest.mark.parametrize("change", CHANGES)
def test_transformed_cuts_equal_lhotses(tmp_path, change):
    call, random = recording(tmp_path), np.random.default_rng(0)
    cuts = [recording(tmp_path, "whole", channels=1).to_cut()]
    for k in range(10):
        start, seconds = np.round(random.uniform(0.1, 0.9, 2), 2).tolist()
        cuts.append(lhotse.MonoCut(f"c{k}", start, seconds, k % 2, recording=call))
    cuts = change(lhotse.CutSet.from_cuts(cuts)).to_eager()
    dataset = SeqbinAudioDataset(cuts, fields=["id"])
    (batch,) = DataLoader(dataset, len(cuts), collate_fn=PadCollate())
    for k, cut in enumerate(cuts):
        assert_close(dataset[k]["audio"], cut)
        assert batch["audio"][k, : cut.num_samples].equal(dataset[k]["audio"])
        assert (dataset[k]["id"], dataset[k]["sample_rate"]) == (cut.id, cut.sampling_rate)
    assert np.allclose(dataset.durations, [cut.duration for cut in cuts], atol=1e-4)
    cropped = SeqbinAudioDataset(cuts, crop=0.05, speed=1.1, sample_rate=8000)
    assert {len(sample["audio"]) for sample in cropped} == {400}


def test_the_commands_keep_the_speed_and_the_supervisions(tmp_path):
    cut = recording(tmp_path, channels=1).to_cut()
    cut.supervisions = [said("b", 1, 0.5), said("a", 0.2, 0.4)]
    cuts = lhotse.CutSet.from_cuts([cut.perturb_speed(0.8), cut])
    cuts.to_file(source := str(tmp_path / "cuts.jsonl.gz"))
    assert main(["verify", source, "--workers", "1"]) == main(["inspect", source]) == 0
    assert main(["pack", source, f"{tmp_path}/out", "--workers", "1"]) == 0
    line = json.loads((tmp_path / "out/manifest.jsonl").read_text().splitlines()[0])
    assert line["origin"].endswith("speed 0.8")
    for one in (source, tmp_path / "out"):
        slow, plain = SeqbinAudioDataset(one, fields=["supervisions"])
        assert_close(slow["audio"], cuts[0]), assert_close(plain["audio"], cut)
        times = [(one["start"], one["end"]) for one in slow["supervisions"]]
        assert np.allclose(times, [(0.25, 0.75), (1.25, 1.875)], atol=1e-4)
        assert plain["supervisions"][0] == {"start": 0.2, "end": 0.6, "text": "a", "speaker": "p0"}


def test_recordings_with_supervisions(tmp_path):
    recordings = lhotse.RecordingSet.from_recordings([recording(tmp_path)])
    segments = [said("a", 0.11, 0.5), said("b", 0.33, 1.01, 1), said("c", 1.5, 0.5)]
    folder = tmp_path / "manifests"
    folder.mkdir()
    for split, own in (("train", segments), ("dev", segments[:1])):
        recordings.to_file(folder / f"x_recordings_{split}.jsonl.gz")
        lhotse.SupervisionSet(own).to_file(folder / f"x_supervisions_{split}.jsonl.gz")
    pair = sorted(folder.glob("*train*"))
    for source, split in (
        (pair, None),
        (pair[1], None),
        (folder, "train"),
        (folder / "*", "train"),
    ):
        dataset = SeqbinAudioDataset(source, split=split, fields=["id", "speaker"])
        for sample, one in zip(dataset, segments, strict=True):
            theirs = recordings[0].load_audio(one.channel, one.start, one.duration)[0]
            assert np.array_equal(sample["audio"], theirs)
            assert (sample["id"], sample["text"], sample["speaker"]) == (
                one.id,
                one.id,
                one.speaker,
            )
    with pytest.warns(UserWarning, match="whole recordings, without texts"):
        assert SeqbinAudioDataset(pair[0]).durations.tolist() == [2]
    assert np.array_equal(
        SeqbinAudioDataset(recordings, mono=False)[0]["audio"], recordings[0].load_audio()
    )
    lhotse.SupervisionSet.from_segments([said("z", 0, 1, of="gone")]).to_file(pair[1])
    with pytest.raises(DataError, match="line 1: the supervision 'z' is of the recording 'gone'"):
        SeqbinAudioDataset(pair)


def test_lazy_sets(tmp_path):
    cuts = lhotse.CutSet.from_cuts([recording(tmp_path).to_cut()])
    cuts.to_file(tmp_path / "cuts.jsonl")
    lazy = lhotse.CutSet.from_file(tmp_path / "cuts.jsonl")
    assert len(SeqbinAudioDataset([lazy.repeat(2), cuts, cuts[0], tmp_path / "cuts.jsonl"])) == 5
    endless = lazy.filter(lambda cut: pytest.fail("It was read.")).repeat()
    for one in (endless, endless.resample(8000), lhotse.CutSet.mux(lazy, endless), lazy + endless):
        with pytest.raises(ValueError, match="never ends"):
            SeqbinAudioDataset(one)


@pytest.mark.parametrize("storage", ["numpy_files", "lilcom_chunky", "lilcom_files", "shar"])
def test_stored_arrays_equal_lhotses(tmp_path, storage):
    if "lilcom" in storage:
        pytest.importorskip("lilcom")
    random = np.random.default_rng(0)
    whole = recording(tmp_path, rate=8000, seconds=12, channels=1).to_cut()
    writer = lhotse.features.io.get_writer(storage.replace("shar", "numpy_files"))
    with writer(tmp_path / "arrays") as arrays:
        extractor = lhotse.Fbank(lhotse.FbankConfig(sampling_rate=8000, num_filters=4))
        whole = whole.compute_and_store_features(extractor, arrays)
        whole.voice = arrays.store_array("voice", random.normal(size=5).astype("f4"))
        pitch = random.normal(size=(900, 2)).astype("f4")
        whole.pitch = arrays.store_array("pitch", pitch, frame_shift=1 / 75, temporal_dim=0)
    starts = np.round(random.uniform(0, 11, 12), 3).tolist()
    cuts = [whole.truncate(offset=at, duration=min(6.004, 12 - at)) for at in starts]
    source = cuts = lhotse.CutSet.from_cuts([whole, *cuts])
    names = ["features", "voice", "pitch"]
    if storage == "shar":
        (source := tmp_path / "shar").mkdir()
        cuts.drop_recordings().to_shar(source, dict.fromkeys(names, "numpy"), shard_size=5)
        with pytest.raises(DataError, match=r"has no recording.*array_fields=\['features'"):
            SeqbinAudioDataset(source)
    dataset = SeqbinAudioDataset(source, array_fields=names)
    for k, cut in enumerate(cuts):
        theirs = cut.load_features(), cut.load_custom("voice"), cut.load_custom("pitch")
        for name, values in zip(names, theirs, strict=True):
            assert np.array_equal(dataset[k][name], values)
            assert dataset.lengths(name)[k] == len(values)
    assert np.allclose(dataset.durations, [cut.duration for cut in cuts])
