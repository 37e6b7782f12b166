"""Speech datasets: utterances from manifests, shards and audio files, and their features.

`indexing` opens a corpus as one index. For each sample, the `Corpus` turns a row of it into an
`AudioRequest`, which knows the shape of its result before anything is decoded. `samples` has that
written straight to the padded batch where no user's code needs to see it, and else to a new array.
"""
