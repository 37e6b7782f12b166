"""Fetching the stored values of a column into arrays.

At opening, `column_stores` gives each layout of a column one of three stores: `plain` copies bytes
that need no decoding, `chunked` decodes whole chunks and keeps them, and `through_h5py` reads all
the rest. Each reads rows and boxes, as `base` lays down, and none knows of samples or conversions.
`chunked` gets its chunks from one of the two `decoders`, and keeps them in a `cache`.
"""
