"""Turning manifests, shards and folders into an index of utterances.

`folders` finds the files, and `formats` reads each into records under its own column names, with
the help of the table in `toolkits`. A `ManifestSchema` says which column plays which role, and
turns records into a block. `locate` finds each path's audio, and `sources` runs these steps and
adds the blocks to a `CorpusIndex`. What is unclear is refused, and never guessed.
"""
