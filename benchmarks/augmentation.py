"""Measure the usual recipe for speech, with reverberation and noise, beside lhotse.

Both sides read the same loose wav files in the same batches of 200 s. Half of the utterances get a
room, and half get noise at 10 to 20 dB. Then come lhotse's filter bank, two masks of time and two
of frequency, and padding. lhotse is set up as icefall's recipes do it for features on the fly, but
warps no time and adds no noise to the padding, since we do neither.
"""

import functools
import gc
import multiprocessing
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import soundfile
from torch.utils import data

from benchmarks import harness
from benchmarks.workloads.base import loading
from torchdata_ext import (
    AddNoise,
    BucketBatchSampler,
    DataLoader,
    LogMel,
    PadCollate,
    Reverb,
    SeqbinAudioDataset,
    SpecAugment,
)

RATE = 16_000
RECIPE = {"p": 0.5, "snr": (10, 20), "masks": 2}
# The two draw differently, so outputs are compared where every draw gives the same: one room, a
# noise that is the same wherever it is cut, and one ratio.
CERTAIN = {"p": 1.0, "snr": (10, 10), "masks": 0}


def write_corpora(folder):
    """Write speech of 4 to 20 s, noises of 5 to 60 s, and rooms of 0.5, 1 and 2 s.

    Those are about the lengths of LibriSpeech, of MUSAN's noises and of OpenSLR's simulated rooms.
    """
    generator = np.random.default_rng(0)
    sound = generator.normal(0, 0.05, 120 * RATE)

    def write(name, number, audio):
        (folder / name).mkdir(exist_ok=True)
        soundfile.write(folder / name / f"{number:04}.wav", audio, RATE)

    for name, count, shortest, longest in ("speech", 400, 4, 20), ("noise", 60, 5, 60):
        for number in range(count):
            first = generator.integers(60 * RATE)
            frames = generator.integers(shortest * 100, longest * 100) * RATE // 100
            write(name, number, sound[first : first + frames])
    for number in range(60):
        taps = RATE * 2 ** (number % 3) // 2
        response = generator.normal(0, 0.05, taps) * np.exp(-7 * np.arange(taps) / taps)
        response[:100], response[100] = 0, 0.9
        write("rooms", number, response)
    write("one-room", 0, response)
    write("hum", 0, np.full(30 * RATE, 0.1))


def ours(folder, batches, noise, rooms, *, p, snr, masks):
    steps = [
        Reverb(folder / rooms, p=p),
        AddNoise(folder / noise, snr=snr, p=p),
        LogMel.lhotse(),
        SpecAugment(time_masks=masks, frequency_masks=masks),
    ]
    return loading(
        "torchdata_ext",
        DataLoader,
        SeqbinAudioDataset(folder / "speech", transform=steps),
        normalise=lambda batch: unpadded(batch["features"], batch["features_lengths"]),
        batch_sampler=harness.Endless(batches),
        collate_fn=PadCollate(),
    )


def with_lhotse(folder, batches, noise, rooms, *, p, snr, masks):
    import lhotse
    from lhotse import dataset as parts

    def recordings(name):
        return [lhotse.Recording.from_file(path) for path in sorted((folder / name).iterdir())]

    cuts = [recording.to_cut() for recording in recordings("speech")]
    for cut in cuts:
        cut.supervisions = [
            lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="")
        ]
    noises = lhotse.CutSet([recording.to_cut() for recording in recordings(noise)])
    masking = (
        parts.SpecAugment(
            time_warp_factor=None, num_frame_masks=masks, num_feature_masks=masks, p=1.0
        )
        if masks
        else None
    )
    dataset = parts.K2SpeechRecognitionDataset(
        cut_transforms=[
            parts.ReverbWithImpulseResponse(
                recordings(rooms), p=p, preserve_id=True, randgen=random.Random(0)
            ),
            # icefall cuts MUSAN into windows of 10 s.
            parts.CutMix(
                noises.cut_into_windows(30 if noise == "hum" else 10).to_eager(),
                snr=snr,
                p=p,
                pad_to_longest=False,
                preserve_id=True,
            ),
        ],
        input_strategy=parts.OnTheFlyFeatures(lhotse.Fbank()),
        input_transforms=[masking] if masks else [],
    )
    # Batches that are planned already spare it its sampler's time.
    planned = [lhotse.CutSet([cuts[index] for index in batch]) for batch in batches]
    return loading(
        "lhotse",
        data.DataLoader,
        dataset,
        normalise=lambda batch: unpadded(batch["inputs"], batch["supervisions"]["num_frames"]),
        sampler=harness.Endless(planned),
        batch_size=None,
    )


def unpadded(features, lengths):
    """Return each utterance's frames but the last two, in which lhotse's see the padding."""
    return [one[: length - 2] for one, length in zip(features, lengths, strict=True)]


def hours(batch):
    if "features_lengths" in batch:
        return int(batch["features_lengths"].sum()) / 100 / 3600
    return int(batch["supervisions"]["num_frames"].sum()) / 100 / 3600


def main():
    arguments = harness.parse_arguments(__doc__, [])
    if not harness.installed("lhotse"):
        return
    multiprocessing.set_start_method("fork")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    title = "Speech: reverberation, noise, filter bank and masks"
    with tempfile.TemporaryDirectory(prefix="benchmarks-") as scratch:
        folder = Path(scratch)
        write_corpora(folder)
        durations = SeqbinAudioDataset(folder / "speech").durations
        # lhotse puts a batch's longest first.
        batches = [
            sorted(batch, key=lambda index: -durations[index])
            for batch in BucketBatchSampler(durations, max_batch_length=200)
        ]
        sides = [functools.partial(side, folder, batches) for side in (ours, with_lhotse)]
        certain = [side("hum", "one-room", **CERTAIN) for side in sides]
        harness.check_equal(title, certain, {one.name: 0 for one in certain}, tolerance=0.01)
        contenders = [side("noise", "rooms", **RECIPE) for side in sides]
        for contender in contenders:
            contender.checked = False
        gc.freeze()  # Or the collection before each run takes about as long as the run.
        harness.compare(title, contenders, arguments, unit="hours/s", size=hours, seconds=2.0)


if __name__ == "__main__":
    main()
