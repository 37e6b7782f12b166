"""Turning stored values into those that a sample holds.

`decoding` chooses one `Conversion` for each column at opening, from its options and from what the
files say: another dtype, CF's packing, categories, strings or bytes. `values` then makes tensors
and lists of the arrays.
"""
