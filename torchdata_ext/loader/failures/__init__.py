"""Reproducing a failure and finding its cause.

`trials` runs a loader's work in throw-away processes, and `diagnose` decides which trials to run
and what they show.
"""
