"""Our samplers, and the padding of their batches.

A sampler is a `PlannedSampler`, from `plans`, which iterates and keeps state. Its `_core` is a
`Planner`, whose plan of an epoch is a pure function of its arguments, seed and epoch, and of which
each rank takes a share.

`buckets` groups samples by length, within the `limits` and the `edges`, and orders the batches in
`steps`. A `mix` gives groups their shares, and `quotas` draws them. `block_shuffle` keeps to a few
stored blocks at a time, with a `computed_plan` where the samples are too many to list. `padding`
collates: it writes each field through `arrays`, and takes any fixed shapes from `shapes`.
"""
