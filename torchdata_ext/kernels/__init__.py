"""The few loops that are compiled, each beside its twin in NumPy or torch.

The twin is the authority on the result, and runs where `extension` finds no compiled module.
"""
