"""Objects behind URLs, read by ranges and pinned to the version that a dataset opened.

`services` has each service's rules, `connections` and `retrying` make our own requests, and
`systems` goes through fsspec where we can't. `batches` fetches a batch's ranges together, and
`mirror` is the data cache. Only `access` ever sees a URL's secrets.
"""
