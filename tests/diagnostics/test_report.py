import dataclasses
import json
import pickle

import numpy as np
import pytest

from torchdata_ext import FailureReport, WorkerCrashError

REPORT = FailureReport(
    kind="killed", event="was killed by SIGKILL", cause="Why.", phase="loading", batch=3, epoch=0
)


def test_json_keeps_every_field():
    report = dataclasses.replace(
        REPORT, index=(1, "a"), indices=[(1, "a"), [2], "día", 5], replay={"asked": 1}
    )
    assert FailureReport.from_json(report.to_json()) == report


def test_other_indices_become_plain_or_their_repr():
    report = dataclasses.replace(REPORT, index=np.int64(3), indices=[{7}])
    again = FailureReport.from_json(report.to_json())
    assert (again.index, repr(again.indices)) == (3, "[{7}]")
    assert again.to_json() == report.to_json()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": "x"}, "not a failure"), ({"version": 9}, "Upgrade"), ({"x": 1}, "damaged")],
)
def test_wrong_json(change, message):
    with pytest.raises(ValueError, match=message):
        FailureReport.from_json(json.dumps(json.loads(REPORT.to_json()) | change))


def test_it_fits_a_screen_whatever_it_holds():
    text = "line\n" * 999
    report = dataclasses.replace(
        REPORT, index="x" * 999, indices=list(range(9999)), stack=text, stderr=text, cause=text
    )
    assert len(str(report).splitlines()) <= 30
    assert len(str(report)) < 2000


def test_the_error_pickles():
    error = pickle.loads(pickle.dumps(WorkerCrashError(REPORT, "Preface.")))
    assert (error.report, str(error)) == (REPORT, f"Preface.\n{REPORT}")
