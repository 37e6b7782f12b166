"""The command line.

`main` parses the arguments and calls one command: `inspect`, `verify`, `pack`, `repack`, `run` or
`demo`. `staging` makes an output appear whole.
`targets` tells HDF5 paths from speech, and the commands open both as the datasets do.
"""
