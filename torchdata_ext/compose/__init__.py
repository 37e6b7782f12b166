"""What our datasets share, and how a batch finds them inside torch's wrappers.

`BatchDataset` is the base of a dataset that reads a whole batch at once, into memory that `fetch`
gives it. `batches` follows a batch's indices through `Subset`, `ConcatDataset` and `StackDataset`
to each such dataset, and `shares` merges what they read into the order asked for. `derived` has our
own subsets and sums, and `columns` their lazy arrays, which `statistics` reduces. `nesting` alone
looks inside the wrappers.
"""
