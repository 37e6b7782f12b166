"""Which kind of field reads a column."""

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.column import Column, Identity
from torchdata_ext.hdf5.index.scan import Index
from torchdata_ext.hdf5.samples.dense import DenseField
from torchdata_ext.hdf5.samples.fields import Field, IdField
from torchdata_ext.hdf5.samples.flat import RaggedField, SparseField
from torchdata_ext.hdf5.samples.nullable import NullableField, NullableWholeField, has_missing
from torchdata_ext.hdf5.samples.padding import PaddedField
from torchdata_ext.hdf5.samples.per_source import AttributeField, WholeField
from torchdata_ext.hdf5.samples.positions import PositionField, is_dimension
from torchdata_ext.hdf5.samples.rows import Setting


def field_for(index: Index, number: int, column: Column, setting: Setting, source_ids: Array | None = None) -> Field:
    """Return the field for the index's column of that number."""
    parts = index.parts[number]
    if isinstance(column, Identity):
        return IdField(column.path == "row", source_ids)
    if column.attribute is not None:

        def where(source: int) -> str:
            return f"The attribute {column.attribute!r} in {index.sources[source]}"

        return AttributeField(index.attributes[number], column, where)
    if is_dimension(parts):
        if column.whole:
            return AttributeField([np.arange(size) for (size,) in parts.shapes], column, parts.where)
        return PositionField(parts, column, setting)
    if has_missing(parts):
        return NullableWholeField(parts, column) if column.whole else NullableField(parts, column, setting)
    if column.whole:
        return WholeField(parts, column)
    if parts.others:
        return (SparseField if parts.widths else RaggedField)(parts, column, setting)
    return (DenseField if column.pad is None else PaddedField)(parts, column, setting)
