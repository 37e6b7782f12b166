"""Saving where a loader stands, and starting from there.

`checkpoint` plans every epoch, from a loaded state or from where the loader stands. A state counts
the batches that were delivered, never those that were read ahead. `stored` is its format, and
`other_ranks` adapts one that another rank saved.
"""
