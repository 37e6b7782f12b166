"""Evidence from failing workers, the reports made from it, and checks on the user's objects.

A worker notes what it does in a `breadcrumb`, which lies in its `blackbox`. After a death or a
hang, `causes` explains that, its `stderr` and what the `system` knows, and `report` shows the
result. `walk` is the one search of the user's objects, and `hazards` and `copying` are checks over
it.
"""
