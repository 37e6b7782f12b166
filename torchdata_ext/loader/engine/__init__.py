"""Getting batches made: the scheduler decides, the driver carries that out, and a pool does the work."""
