"""A run that is struck from outside ends as the run that was not."""

import random
import sys

import pytest

from tests.support import faults
from tests.support.running import prepare

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and limits on other processes")

FAULTS = [
    ("SIGKILL of a rank", "in a save"),
    ("SIGSTOP of a data worker", "in a step"),
    ("a truncated checkpoint shard", "in a step"),
    ("SIGKILL of a data worker", "in a step"),
    ("a full disk", "in a step"),
    ("SIGKILL of the launcher", "in a save"),
    ("a missing data shard", "in a step"),
    ("SIGSTOP of a rank", "at the start"),
    ("SIGTERM", "at the start"),
    ("SIGSTOP of a rank", "in a step"),
    ("a missing checkpoint shard", "in a save"),
    ("a truncated data shard", "in a save"),
    ("SIGSTOP of a rank", "in a save"),
    ("SIGTERM", "in a save"),
]


@pytest.mark.slow
def test_a_run_that_faults_strike_ends_as_the_unbroken_one(tmp_path):
    recipe, rng = prepare(tmp_path, 25 * len(FAULTS)), random.Random(0)
    list(faults.survive(recipe, tmp_path / "unbroken", [], rng))
    assert len(list(faults.survive(recipe, tmp_path / "struck", FAULTS, rng))) == len(FAULTS)
    assert faults.outcome(tmp_path / "struck") == faults.outcome(tmp_path / "unbroken")
