"""Finding what is where in a set of HDF5 files, and keeping that as plain data.

`indexing` has `file_scan` open each file that the index cache doesn't know. The result is a
`ColumnIndex` for each key, which gives each source's file, offset, length and `Layout`. Nothing
here reads a sample.
"""
