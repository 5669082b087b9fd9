"""The rehearsal stands in for the runtime's own parts, so a change to those can break it unseen."""

import re
import subprocess
import sys
from statistics import median

import pytest

from benchmarks.rehearsed.rehearse import LAYOUTS
from tests.support.checkout import ROOT


@pytest.mark.slow
def test_every_layouts_rehearsal_takes_about_its_simulated_time():
    command = [sys.executable, "-m", "benchmarks.rehearsed.rehearse"]
    said = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = {cells[1]: cells[2:] for line in said.splitlines() if (cells := re.split(r" ?\| ?", line))[1:]}
    ratios = [float(rows[name][0]) / float(rows[name][1]) for name in LAYOUTS]
    # Other work on the machine can only slow a rehearsal down.
    assert min(ratios) > 0.95 and median(ratios) < 1.25
