"""Finding the slow lines of a user's dataset, and saying what to change.

`session` gives batches to one throw-away worker, in which a `Probe` traces them. `findings` adds up
the lines' costs, `advice` turns them into sentences, and `report` shows both.
"""
