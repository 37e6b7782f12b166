"""Transforms that put an utterance in a noisy place, or in a room."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import torch

from torchdata_ext.core.arrays import Array
from torchdata_ext.speech.effect import Effect, uniform
from torchdata_ext.speech.request import Crop
from torchdata_ext.speech.sounds import Sounds, SoundSource

_MOST_DECIBELS = 150  # Past this, float32 keeps nothing of the weaker sound.
_LONGEST_ROOM = 20.0  # In seconds. A cathedral rings for about 10.
_SMALLEST_BLOCK, _MOST_PARTS = 4096, 6  # Of a convolution, as measured on speech at 16 kHz.
_NOT_FINITE = "it has samples that are NaN, infinite or far beyond full scale"


class AddNoise(Effect):
    """This transform adds a random piece of a random noise to a sample's `audio`.

    The length stays. Only the piece is decoded, and it is resampled to the sample's rate. A noise
    that is too short is looped, from a random point. Each channel of the audio gets the noise's
    channel of the same number, and those repeat if they are too few. If the audio or the piece is
    all zeros, nothing is added. The sum isn't clipped, and `audio_fields` stay clean.

    It draws from torch's random stream, so resuming and retrying repeat it. Put it after `Reverb`,
    and before any features.

    Args:
        noise: A speech dataset, a subset or sum of them, or any source of one. Each of its samples
            is as likely as another. Audio is read as it is stored, whatever the dataset's
            `sample_rate` and `mono`, but one with a `transform` or `crop`, or in `Cached`, makes
            its whole sample first. For URLs, give the dataset a `data_cache`, or each piece waits
            for the server in turn.
        snr: The ratio of the audio's power to the piece's, in dB, over the whole utterance and all
            channels. It is a number, or the least and the most to draw uniformly from.
        p: The probability that a sample gets noise.
    """

    def __init__(
        self, noise: SoundSource, *, snr: float | tuple[float, float] = (10, 20), p: float = 0.5
    ) -> None:
        super().__init__(p)
        self._least, self._most = _checked_snr(snr)
        self._noise = Sounds(noise, "noise")

    def _applied(self, audio: Array, rate: int) -> Array:
        which, start, loudness = uniform(3)
        channels, frames = audio.shape
        number = int(which * len(self._noise))
        noise = self._noise.read(number, rate, channels, Crop(frames / rate, start))
        if 0 < noise.shape[1] < frames:
            noise = _looped(noise, int(start * noise.shape[1]), frames)
        noise_energy = _energy(noise)
        if not math.isfinite(noise_energy):
            raise self._noise.error(number, _NOT_FINITE)
        if not noise_energy:
            return audio
        snr = self._least + loudness * (self._most - self._least)
        mixed = noise * np.float32(math.sqrt(_energy(audio) / noise_energy) * 10 ** (-snr / 20))
        mixed += audio
        return mixed


class Reverb(Effect):
    """This transform convolves a sample's `audio` with the impulse response of a random room.

    The length, the timing and the level stay: the response's peak counts as no delay, the echo past
    the end is cut off, and the result has the power that the audio had. The response is resampled
    to the sample's rate, and one of a lower rate passes only the frequencies that it has. Each
    channel of the audio gets the response's channel of the same number, and those repeat if they
    are too few. They share one delay and one gain, so the differences between microphones stay.
    `audio_fields` stay dry.

    It draws from torch's random stream, so resuming and retrying repeat it. Put it before
    `AddNoise` and any features.

    Args:
        rooms: Impulse responses of up to 20 s: a speech dataset without `crop` or `window`, a
            subset or sum of them, or any source of one. They are read as `AddNoise` reads its
            noise.
        p: The probability that a sample is reverberated.
    """

    def __init__(self, rooms: SoundSource, *, p: float = 0.5) -> None:
        super().__init__(p)
        self._rooms = Sounds(rooms, "rooms")
        if self._rooms.has_pieces:
            raise ValueError(
                "rooms has crop= or window=, whose pieces would lack the direct sound. Leave it "
                "out."
            )
        durations = self._rooms.durations()
        longest = int(durations.argmax())
        if durations[longest] > _LONGEST_ROOM:
            raise self._rooms.error(
                longest,
                f"it lasts {durations[longest]:,.1f} s, and a room's impulse response may last "
                f"{_LONGEST_ROOM:g} s, so it may be a noise",
            )

    def _applied(self, audio: Array, rate: int) -> Array:
        (which,) = uniform(1)
        number = int(which * len(self._rooms))
        response = self._rooms.read(number, rate, len(audio))
        magnitudes = np.abs(response)
        peaks = magnitudes.max(axis=1, initial=0)
        if not np.isfinite(peaks).all():
            raise self._rooms.error(number, _NOT_FINITE)
        if not peaks.all():
            raise self._rooms.error(number, "it has a silent channel, which would erase the speech")
        delay = int(magnitudes.argmax(axis=1).min())
        wet = _convolved(audio, response / peaks.max(), delay)
        wet_energy = _energy(wet)
        if wet_energy:
            wet *= np.float32(math.sqrt(_energy(audio) / wet_energy))
        return wet


def _checked_snr(snr: object) -> tuple[float, float]:
    ends: list[Any] = list(snr) if isinstance(snr, Iterable) else [snr, snr]
    if len(ends) == 2 and all(isinstance(end, Real) for end in ends):
        least, most = map(float, ends)
        if -_MOST_DECIBELS <= least <= most <= _MOST_DECIBELS:
            return least, most
    raise ValueError(
        f"snr must be a number of dB from -{_MOST_DECIBELS} to {_MOST_DECIBELS}, or the least and "
        f"the most, such as (10, 20), not {snr!r}."
    )


def _energy(audio: Array) -> float:
    # Not by BLAS, whose rounding depends on the address and on its threads.
    return float(np.square(audio).sum())


def _looped(sound: Array, first: int, frames: int) -> Array:
    """Return so many frames of `[channels, time]`, repeated end to end, from `first` on."""
    times = math.ceil((first + frames) / sound.shape[1])
    return np.tile(sound, times)[:, first : first + frames]


def _convolved(audio: Array, response: Array, delay: int) -> Array:
    """Return as many frames of each channel's convolution as the audio has, from `delay` on.

    Both are cut into blocks, whose spectra are multiplied in pairs, and the results overlap and
    add. torch plans each FFT anew, which for one as long as the response costs more than the work.
    """
    channels, frames = audio.shape
    taps = response.shape[1]
    block = _SMALLEST_BLOCK
    while block * _MOST_PARTS < taps:
        block *= 2
    parts = math.ceil(taps / block)
    # The result must not depend on the number of threads, which is another in a worker. They would
    # split the FFT of a lone block, and torch's products, and so round differently.
    blocks = max(math.ceil((delay + frames) / block), 2)
    # Each block is followed by as many zeros, into which its product spreads.
    rows = np.zeros((channels, parts + blocks, 2 * block), np.float32)
    _fill_blocks(rows[:, :parts, :block], response)
    _fill_blocks(rows[:, parts:, :block], audio)
    room, dry = np.split(torch.fft.rfft(torch.from_numpy(rows)).numpy(), [parts], axis=1)
    spectra = dry * room[:, :1]
    for part in range(1, min(parts, blocks)):
        spectra[:, part:] += dry[:, :-part] * room[:, part, None]
    wet = torch.fft.irfft(torch.from_numpy(spectra)).numpy()
    joined = wet[:, :, :block].copy()
    joined[:, 1:] += wet[:, :-1, block:]
    return joined.reshape(channels, -1)[:, delay : delay + frames]


def _fill_blocks(out: Array, audio: Array) -> None:
    """Write `[channels, time]` to the start of `[channels, blocks, block]`."""
    channels, _, block = out.shape
    whole, rest = divmod(audio.shape[1], block)
    out[:, :whole] = audio[:, : whole * block].reshape(channels, whole, block)
    if rest:
        out[:, whole, :rest] = audio[:, -rest:]
