"""Moving batches to an accelerator while the training step runs.

A `prefetcher` hands each batch to a `transfer` thread. For each device, a `lane` stages it in
pinned memory and copies it on a side stream. `batches` finds the tensors to move. `backend` makes
every call to the accelerator, so the tests can put a simulated one in its place. `dataset` keeps
data on the device instead.
"""
