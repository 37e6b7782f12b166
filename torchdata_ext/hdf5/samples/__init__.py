"""Numbering a dataset's samples, and reading all the keys of a batch.

The `SampleGrid` says where the sample of each index lies, after windows, strides, episodes and
filters. The `SampleReader` has each key's reader fill its part of the batch, and then checks the
files once. The `SampleForm` nests those values as the user's `keys` were. `UsedRows` finds the
stored rows behind some samples, for their statistics. `where` asks the user which rows to keep.
"""
