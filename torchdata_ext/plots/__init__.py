"""Pictures of datasets, samplers and loaders. They need matplotlib, the `plot` extra.

`subjects` decides what to show of an object, `views` finds the panels in an array, and `arrays`
draws them.
"""

from torchdata_ext.plots.picture import Picture
from torchdata_ext.plots.subjects import plot

__all__ = ["Picture", "plot"]
