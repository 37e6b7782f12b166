"""What any package may import: errors, warnings, display, pickles and the type of an array.

Stored pickles name `pickles` and `once`, so neither may move.
"""
