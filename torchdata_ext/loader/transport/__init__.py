"""What crosses between the training process and a worker, and how.

`messages` go over each worker's own socket, its `channel`. A batch of plain tensors travels as
`buffers`, and any other goes through `pickling`. Either way, large arrays lie in reused `slabs`.
A worker that isn't forked gets the user's objects by `shipping`.
"""
