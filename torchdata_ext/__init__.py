"""A faster drop-in DataLoader for PyTorch, with HDF5 and speech datasets and crash reports."""

from torchdata_ext.core.errors import DataError
from torchdata_ext.diagnostics.report import FailureReport, WorkerCrashError
from torchdata_ext.loader.dataloader import DataLoader

__all__ = ["DataError", "DataLoader", "FailureReport", "WorkerCrashError"]
