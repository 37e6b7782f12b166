"""Which samples come when.

`epoch` alone decides an epoch's number, and `samplers` looks into the user's chain of them. The
`feed` pulls each batch's indices with torch's exact draws, and can get back to the same place.
"""
