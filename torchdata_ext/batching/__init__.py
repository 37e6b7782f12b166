"""Our samplers, and the collating of their batches.

A sampler is a `PlannedSampler`, from `plans`, which iterates and keeps state. Its `_core` is a
`Planner`, whose plan of an epoch is a pure function of its arguments, seed and epoch, and of which
each rank takes a share.

The sampler in `buckets` has three planners. `bucket_planner` groups samples by length, within the
`limits` and the `edges`, and orders the batches in `steps`. `pack_planner` fills `rows`, and
`group_planner` puts a few groups in each batch. A `mix` gives groups their shares, and `quotas`
draws them. `block_shuffle` keeps to a few stored blocks at a time, with a `computed_plan` where the
samples are too many to list.

`padding` and `packing` collate. They know `fields` by name, and write each through `arrays`. Fixed
shapes for padding come from `shapes`.
"""
