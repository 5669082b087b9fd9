"""The rehearsal stands in for the runtime's own parts, so a change to those can break it unseen."""

import re
import subprocess
import sys

import pytest

from benchmarks.rehearsed.rehearse import LAYOUTS
from tests.support.checkout import ROOT


@pytest.mark.slow
def test_every_layouts_rehearsal_takes_as_long_as_its_simulation():
    command = [sys.executable, "-m", "benchmarks.rehearsed.rehearse", "--steps", "1"]
    said = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = re.findall(r"(?m)^\| (.+?) \| ([\d.]+) \| ([\d.]+) \|", said)
    assert [name for name, _, _ in rows] == list(LAYOUTS)
    for name, rehearsed, simulated in rows:
        # A busy machine wakes its sleepers late, and never early.
        assert 0.98 < float(rehearsed) / float(simulated) < 1.15, name
