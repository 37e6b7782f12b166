"""Which samples come when.

`samplers` looks into the user's chain of them. The `feed` pulls each batch's indices with torch's
exact draws, and can get back to the same place.
"""
