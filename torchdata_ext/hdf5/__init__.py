"""Datasets over HDF5 files."""
