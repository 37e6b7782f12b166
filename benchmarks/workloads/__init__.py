"""The jobs that are measured, by name."""

from benchmarks.workloads import arrow, caching, hdf5, loader, speech, training

README = {
    "tiny": loader.Tiny,
    "large": loader.Large,
    "python": loader.Python,
    "images": loader.Images,
    "cached-images": caching.Images,
    "rows": hdf5.Rows,
    "gzip-rows": hdf5.GzipRows,
    "frames": hdf5.Frames,
    "wav": speech.Wav,
    "flac": speech.Flac,
    "log-mel": speech.LogMelFromWav,
    "train-hdf5": training.OnHDF5,
    "train-speech": training.OnSpeech,
}
FURTHER = {
    "lists": loader.Lists,
    "waiting": loader.Waiting,
    "cached-photos": caching.Photos,
    "cached-mp3": caching.Mp3,
    "cached-volumes": caching.Volumes,
    "cached-tokens": caching.Tokens,
    "arrow": arrow.ArrowWav,
    "mel-in-numpy": loader.MelInNumPy,
    "gzip-frames": hdf5.GzipFrames,
    "patches": hdf5.Patches,
    "groups": hdf5.Groups,
    "remote": hdf5.RemoteFrames,
}
WORKLOADS = README | FURTHER
