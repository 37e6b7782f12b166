"""Benchmarks. Run one with `python -m benchmarks.NAME`; docs/benchmarks.md gives the method."""
