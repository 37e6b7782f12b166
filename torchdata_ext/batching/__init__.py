"""Our samplers, and the padding of their batches.

A sampler is a `PlannedSampler`: its epoch is a plan that is a pure function of its arguments, seed
and epoch, of which each rank takes a share. `buckets` groups samples by length, with the edges of
`grouping` and the draws of `mix` and `quotas`. `block_shuffle` keeps to a few stored blocks at a
time. `padding` collates.
"""
