"""Reading the values of one key, given the source and row of each sample.

A `ColumnReader` allocates the batch, asks the column's stores for rows or regions, and applies its
conversion. `kinds` chooses the reader: `dense` for ordinary datasets, `ragged` for rows that
offsets cut out, and `per_source` for whole datasets and attributes. `images` decodes what one
of these reads, and `stacked` makes one key of several.
"""
