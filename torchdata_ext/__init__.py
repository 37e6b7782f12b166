"""A faster drop-in DataLoader for PyTorch, with HDF5 and speech datasets and crash reports."""

from torchdata_ext.batching.block_shuffle import BlockShuffleSampler
from torchdata_ext.batching.buckets import BucketBatchSampler
from torchdata_ext.batching.mix import Mix
from torchdata_ext.batching.packing import PackCollate
from torchdata_ext.batching.padding import PadCollate
from torchdata_ext.caching.cached import Cached
from torchdata_ext.caching.shared_list import SharedList
from torchdata_ext.core.errors import DataError
from torchdata_ext.device.dataset import DeviceDataset
from torchdata_ext.device.prefetcher import DevicePrefetcher
from torchdata_ext.diagnostics.report import FailureReport, WorkerCrashError
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.dataset import ConcatHDF5Dataset
from torchdata_ext.loader.dataloader import DataLoader
from torchdata_ext.loader.enabling import enable
from torchdata_ext.loader.failures.diagnose import diagnose
from torchdata_ext.loader.parallel_map import parallel_map
from torchdata_ext.plots import plot
from torchdata_ext.profiling.session import profile
from torchdata_ext.speech.acoustics import AddNoise, Reverb
from torchdata_ext.speech.dataset import SeqbinAudioDataset
from torchdata_ext.speech.features import LogMel, LogSpectrogram
from torchdata_ext.speech.masks import SpecAugment
from torchdata_ext.speech.seqbin import SeqbinReader, SeqbinWriter

__all__ = [
    "AddNoise",
    "BlockShuffleSampler",
    "BucketBatchSampler",
    "Cached",
    "Column",
    "ConcatHDF5Dataset",
    "DataError",
    "DataLoader",
    "DeviceDataset",
    "DevicePrefetcher",
    "FailureReport",
    "LogMel",
    "LogSpectrogram",
    "Mix",
    "PackCollate",
    "PadCollate",
    "Reverb",
    "SeqbinAudioDataset",
    "SeqbinReader",
    "SeqbinWriter",
    "SharedList",
    "SpecAugment",
    "WorkerCrashError",
    "diagnose",
    "enable",
    "parallel_map",
    "plot",
    "profile",
]
