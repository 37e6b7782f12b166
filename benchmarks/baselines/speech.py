"""Other ways to turn audio files into padded batches."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.baselines import recipes

WINDOW = torch.hann_window(400)


def pad_features(samples):
    features, texts = zip(*samples, strict=True)
    lengths = torch.tensor([len(one) for one in features])
    return {
        "features": pad_sequence(features, batch_first=True),
        "features_lengths": lengths,
        "text": list(texts),
    }


class Stft(recipes.LooseAudio):
    """soundfile and `torch.stft`, as torchaudio's MelSpectrogram computes it.

    `filters` is `[frequencies, bins]`.
    """

    def __init__(self, paths, texts, filters):
        super().__init__(paths, texts)
        self.filters = filters

    def __getitem__(self, index):
        audio, text = super().__getitem__(index)
        power = (
            torch.stft(audio, 400, 160, window=WINDOW, center=False, return_complex=True)
            .abs()
            .square()
        )
        return (power.T @ self.filters).clamp(min=1e-10).log(), text


class Unfolded:
    """`wave`, frames by `unfold`, and no square root on the way to the power."""

    def __init__(self, paths, texts, filters):
        self.paths, self.texts = paths, texts
        self.window, self.filters = WINDOW / 32768, filters.repeat_interleave(2, 0)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        audio = torch.from_numpy(recipes.read_wave(self.paths[index]).astype(np.float32))
        parts = torch.view_as_real(torch.fft.rfft(audio.unfold(0, 400, 160) * self.window)).flatten(
            1
        )
        return (parts.square_() @ self.filters).clamp_(min=1e-10).log_(), self.texts[index]


class Decoded(recipes.WaveBatches):
    """Another decoder in place of `wave`. It gives a file's 16-bit samples."""

    def __init__(self, paths, texts, decode):
        super().__init__(paths, texts)
        self.read = decode


def dr_flac(path):
    import miniaudio

    return np.frombuffer(miniaudio.flac_read_file_s16(path).samples, np.int16)


def spdl_wav(path):
    import spdl.io

    with open(path, "rb") as file:
        return np.asarray(spdl.io.load_wav(file.read()))[:, 0]
