"""Index tables, beside plain lists of rows."""

import json
import pickle
import random

import numpy as np
import pytest

from torchdata_ext.storage.serialization import Serializer
from torchdata_ext.storage.table import IndexTable, Interned, Strings

VALUES = [1, 1.0, True, "1", (1,), [1], np.float32(1), {"a": b"1"}]
EMPTY = {"whole": 0, "real": "nan", "text": "", "value": "None", "inner": ""}


def some_rows(rng):
    """Return a table that has only some of the columns, and its rows."""
    length = rng.randrange(5)
    texts = [rng.choice(["", "a", "é\udc80", "long" * 9]) for _ in range(length)]
    values = {row: rng.choice(VALUES) for row in range(length) if rng.random() < 0.7}
    columns = {
        "whole": (np.arange(length), list(range(length))),
        "real": (np.zeros(length), ["0.0"] * length),
        "text": (Strings.of(texts), texts),
        "value": (Interned.by_row(values, length), [repr(values.get(k)) for k in range(length)]),
        "inner": (IndexTable(length, {"text": Strings.of(texts[::-1])}), texts[::-1]),
    }
    names = rng.sample(sorted(columns), rng.randrange(6))
    rows = [EMPTY | {name: columns[name][1][row] for name in names} for row in range(length)]
    return IndexTable(length, {name: columns[name][0] for name in names}), rows


def rows_of(table):
    whole = table.columns.get("whole", np.zeros(table.length))
    real = table.columns.get("real", np.full(table.length, np.nan))
    values = table.interned("value").to_dict()
    return [
        {
            "whole": whole[row],
            "real": str(real[row]),
            "text": table.strings("text")[row],
            "value": repr(values.get(row)),
            "inner": table.table("inner").strings("text")[row],
        }
        for row in range(table.length)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_joining_slicing_and_storing_keep_every_row(seed):
    rng, serializer = random.Random(seed), Serializer()
    table, rows = some_rows(rng)
    for _ in range(200):
        start, stop = sorted(rng.choices(range(len(rows) + 1), k=2))
        other, more = some_rows(rng)
        table = IndexTable.concat([table.slice(start, stop), other, table.slice(0, start)])
        rows = rows[start:stop] + more + rows[:start]
        assert rows_of(table) == rows
        described, arrays = serializer.save(table)
        table = serializer.load(json.loads(json.dumps(described)), arrays)
        assert rows_of(table) == rows_of(pickle.loads(pickle.dumps(table))) == rows


def test_a_slice_of_strings_knows_only_its_own():
    strings = Strings.of(["", "s3://a", ""])
    assert [strings.slice(k, k + 1).any() for k in range(3)] == [False, True, False]
    assert [strings.slice(k, k + 1).contains(b"://") for k in range(3)] == [False, True, False]
