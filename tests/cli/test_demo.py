import re
import subprocess
import sys

import pytest

from tests.helpers import ENVIRONMENT


@pytest.mark.soak
@pytest.mark.timeout(600)  # It trains twelve models, which takes two minutes on a busy machine.
def test_demo_trains_compares_crashes_and_cleans_up(tmp_path):
    command = [sys.executable, "-m", "torchdata_ext", "demo"]
    environment = {**ENVIRONMENT, "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "batch/s" not in done.stderr  # Bars are for terminals.
    accuracies = re.findall(r"[\d,]+ samples/s with \d workers, (\d+)% right", done.stdout)
    assert len(accuracies) == 6
    assert min(map(int, accuracies)) > 80
    assert re.search(r"SIGSEGV while loading sample 4321 \(.*shard2\.h5, row 321\)", done.stdout)
    assert not list(tmp_path.iterdir())
