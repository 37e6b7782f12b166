"""Benchmarks.

`python -m benchmarks` reruns the README's table, and docs/benchmarks.md gives the method.
"""
