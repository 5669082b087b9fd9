"""The cost model against other people's measurements."""

import json
from statistics import median

import pytest

from benchmarks.simulated.published import measured_seconds, predict_row
from tests.support.checkout import ROOT

PUBLISHED = ROOT.parent / "shared" / "published" / "given.json"
pytestmark = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs ../shared/published/given.json")


def rows(chosen):
    return [row for row in json.loads(PUBLISHED.read_text())["rows"] if chosen(row)]


@pytest.mark.parametrize(
    "chosen",
    [
        lambda row: row["id"].startswith("zb") and row["id"].endswith("1f1b"),
        pytest.param(
            lambda row: row["id"].startswith("zb") and row["id"].endswith("1f1b-i"), marks=pytest.mark.slow
        ),
        pytest.param(
            lambda row: row["id"].startswith("recompute") and row["kind"] == "step", marks=pytest.mark.slow
        ),
    ],
    ids=["zero bubble, 1F1B", "zero bubble, interleaved", "korthikanti"],
)
def test_the_median_error_is_at_most_a_tenth(chosen):
    assert median(abs(predict_row(row) / measured_seconds(row) - 1) for row in rows(chosen)) <= 0.1


def test_a_prediction_reads_nothing_that_was_measured():
    (row,) = rows(lambda row: row["id"] == "recompute-22b-full")
    blind = {
        key: value for key, value in row.items() if key not in ("id", "step_s", "mfu", "extra", "source")
    }
    assert predict_row(blind) == predict_row(row)


@pytest.mark.parametrize("key", ["pp", "tp", "gpus", "gpu", "system", "virtual_stages"])
def test_what_follows_from_the_rest_of_a_row_may_be_left_out(key):
    (row,) = rows(lambda row: row["id"] == "zb-1.5b-m24-1f1b")
    assert predict_row(row | {key: None}) == predict_row(row)
