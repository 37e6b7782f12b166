"""`repack` copies HDF5 files, with chunks that suit the way they will be read.

`command` runs the job. `plan` decides which datasets change, by the rules in `chunking`.
`objects` rebuilds a file's groups, links and attributes, `elements` carries values and references
from one file to the other, and `slabs` moves a dataset's values in pieces of bounded size.
"""
