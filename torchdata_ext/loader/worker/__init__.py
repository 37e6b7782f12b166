"""Making one batch from its indices, in a worker process or in the training process.

`main` is a process's loop, and `lifetime` has what ends it. The `runner` retries or skips on
exceptions. `progress` sets the random state and keeps the cursor, the `fetcher` reads the samples,
with `concurrency` if asked, and `collate` makes a batch of them. `open_files` keeps workers and
threads from sharing a file's position. Every step leaves a breadcrumb, in case the process dies.
"""
