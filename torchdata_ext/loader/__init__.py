"""The DataLoader, and the engine that makes its batches.

`dataloader` and `iterator` are torch's interface. Each `iter()` reads a `config`, and `history`
holds what outlives an epoch. `epochs` numbers the epoch, `resume` plans it, and `order` feeds its
indices. The `scheduler` decides who loads what, without any I/O, and the `engine` carries that out
on a `pool` of processes, or inline. `worker` makes a batch, `transport` brings it back, and its
`cursors` say how another worker could take over. `parallel_map`, `failures` and `tuning` use the
same engine.
"""
