"""Seqbin containers, manifests and audio datasets."""
