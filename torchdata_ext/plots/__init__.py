"""Pictures of samples, datasets, samplers and loaders. They need matplotlib, the `plot` extra.

`subjects` decides what to show of an object, and `samples` takes samples from it. `arrays` draws
those, as the flat `views` of their arrays. `picture` is the result.
"""

from torchdata_ext.plots.picture import Picture
from torchdata_ext.plots.subjects import plot

__all__ = ["Picture", "plot"]
