"""Many HDF5 files as one dataset, read a batch at a time.

`dataset` and `column` are the public classes. At opening, `scan` finds where every value lies. For
a batch, `samples` turns indices into sources and rows, and each key's reader in `readers` has one
of the `stores` fetch the stored values and `convert` give them their final type.
"""
