"""Pictures of datasets, samplers and loaders. They need matplotlib, the `plot` extra.

`subjects` decides what to show of an object, `arrays` draws samples, and `picture` is the result.
"""

from torchdata_ext.plots.picture import Picture
from torchdata_ext.plots.subjects import plot

__all__ = ["Picture", "plot"]
