"""`num_workers="auto"`.

The `policy` is a pure function from measurements to a pool's size. The `tuner` takes those
measurements, and has the engine resized.
"""
