"""This process and its machine: memory, threads, cores, ranks, random generators and exiting.

Nothing here knows of datasets or loaders. Whatever is kept here for a process must not outlive a
fork of it.
"""
