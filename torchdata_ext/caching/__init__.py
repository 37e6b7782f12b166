"""Keeping what workers would otherwise each compute or copy.

`Cached` computes each sample once. `records` turns a sample into bytes without pickling, a
`SampleFile` holds those for all processes, and `checks` sees that no augmentation is frozen and no
other dataset's sample is served. `SharedList` packs a list, so that reading it copies nothing.
"""
