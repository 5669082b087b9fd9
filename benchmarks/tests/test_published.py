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


def median_error(chosen):
    return median(abs(predict_row(row) / measured_seconds(row) - 1) for row in rows(chosen))


@pytest.mark.parametrize(
    ("schedule", "bound"), [("1f1b", 0.04), pytest.param("1f1b-i", 0.07, marks=pytest.mark.slow)]
)
def test_it_predicts_zero_bubbles_runs_to_which_nothing_was_fitted(schedule, bound):
    assert median_error(lambda row: row["id"].startswith("zb") and row["id"].endswith(schedule)) <= bound


@pytest.mark.slow
def test_it_still_fits_the_runs_that_the_a100s_rate_was_fitted_to():
    assert median_error(lambda row: row["id"].startswith("recompute") and row["kind"] == "step") <= 0.03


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
