"""Turning the bytes of an audio file into samples. This package knows nothing of datasets.

`formats.open_recording` looks at a recording's first bytes, finds its format in one table, and
returns a `Recording`, which has its length and reads any part of it. Each format that we parse has
a file of its own, and `libsndfile` and `pyav` decode the rest. Damage raises `Damaged`, and never
gives noise or shorter audio.
"""
