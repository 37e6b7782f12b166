"""Turning the bytes of an audio file into samples."""
