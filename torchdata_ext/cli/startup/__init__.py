"""The folder that `torchdata-ext run` puts on PYTHONPATH.

Every module in it shadows one of the script's.
"""
