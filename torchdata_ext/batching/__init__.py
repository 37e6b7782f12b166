"""Bucketed batch samplers and padding."""
