"""The rehearsal stands in for the runtime's own parts, so a change to those can break it unseen."""

import subprocess
import sys

import pytest

from benchmarks.rehearsed.rehearse import LAYOUTS
from tests.support.checkout import ROOT


@pytest.mark.slow
def test_every_layout_is_rehearsed():
    command = [sys.executable, "-m", "benchmarks.rehearsed.rehearse"]
    said = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert [name for name in LAYOUTS if f"| {name} |" in said] == list(LAYOUTS)
