"""What any package may import: errors, warnings, how objects display themselves, and how they are
pickled.

Stored pickles name `pickles` and `once`, so neither may move.
"""
