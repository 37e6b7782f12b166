"""Where a dataset's bytes come from, and where its index is kept.

Opening goes through `paths`, which takes local paths and URLs alike, or through `dependencies`,
which also notes what the index depends on. `indexing` then maps a stored index from the `store`,
or scans what has changed. Every index is an `IndexTable`. Reading goes through a `FileSet`, which
maps, reads or fetches ranges, and checks that each file is still the one that was opened. `remote`
has the services.
"""
