import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

import plait
from plait.core.errors import PlaitError
from plait.data.samples import Rejection
from plait.models.sources import open_model
from plait.recipe import load_recipe
from plait.runtime.rejections import RejectionCount
from plait.runtime.setting_up import open_datasets, start_workers
from plait.runtime.trial import try_sources
from tests.support.tiny import recipe

ALONE = SimpleNamespace(
    rank=0,
    size=1,
    gather=lambda value: [value],
    news=lambda value: [value] * bool(value),
    together=nullcontext,
)


def bad(rows):
    return [Rejection("a.json", row, "no image") for row in rows]


def test_a_row_is_reported_in_its_first_epoch_only():
    count = RejectionCount(3, 0.5, Path("log"))
    assert count.add(bad([0, 2]), accepted=1) == bad([0, 2])
    for _ in range(100):
        assert count.add(bad([2, 0]), accepted=1) == []
        count.check(last_step=False)


def test_the_share_is_enforced_once_enough_rows_are_read():
    count = RejectionCount(10**6, 0.5, Path("log"))
    count.add(bad(range(100)), accepted=9)
    count.check(last_step=False)
    count.add(bad([100]), accepted=90)
    with pytest.raises(
        PlaitError, match=r"101 of 200 rows .* data\.max_rejected \(0\.5\).* a\.json, row 0: no image"
    ):
        count.check(last_step=False)


def test_a_run_that_ends_without_a_good_row_fails():
    count = RejectionCount(10**6, 1.0, Path("log"))
    count.add(bad(range(4)), accepted=0)
    count.check(last_step=False)
    with pytest.raises(PlaitError, match="all 4 rows"):
        count.check(last_step=True)


def test_a_limit_of_zero_allows_no_bad_row_however_few_there_are():
    count = RejectionCount(5, 0.0, Path("log"))
    count.add([], accepted=3)
    count.check(last_step=False)
    count.add(bad([4]), accepted=1)
    with pytest.raises(PlaitError, match=r"1 of 5 rows .* data\.max_rejected \(0\.0\)"):
        count.check(last_step=False)


@pytest.mark.parametrize(
    ("data", "refusal"),
    [
        ({"path": ["good", "bad"]}, r"data\.path: every row .* of \S*bad\.jsonl .* row 0: .*does not exist"),
        ({"path": ["good", "bad"], "max_rejected": 1}, None),
        ({"path": ["good", "half"], "max_rejected": 0.2}, None),
        ({"path": ["good", ("half", 9)], "max_rejected": 0.02}, r"data\.path: about 45% .*max_rejected"),
        ({"validation": ["bad"], "max_rejected": 1}, r"data\.validation: every row .*bad\.jsonl"),
        ({"validation": ["half"]}, None),
        ({"validation": ["half"], "max_rejected": 0.02}, r"data\.validation: about 50% .*max_rejected"),
    ],
)
def test_sources_are_tried_before_training_as_data_check_foretells(tiny, tmp_path, data, refusal):
    turns = [{"role": "user", "content": "goat"}, {"role": "assistant", "content": "kite"}]
    good, bad = json.dumps({"messages": turns}), json.dumps({"messages": turns, "images": ["absent.png"]})
    for name, lines in {"good": [good] * 10, "bad": [bad] * 2, "half": [good, bad] * 5}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))

    def source(name, weight=None):
        return {"path": str(tmp_path / f"{name}.jsonl"), "weight": weight}

    settings = recipe(tiny, tmp_path / "run")
    for key, value in data.items():
        if isinstance(value, list):
            value = [source(*each) if isinstance(each, tuple) else source(each) for each in value]
        settings["data"][key] = value
    loaded, report = load_recipe(settings), plait.check_data(settings)
    workers = start_workers(open_datasets(loaded.data), open_model(loaded.model), loaded.data, 0)
    assert (report["validation"] or report)["stops_training"] == bool(refusal)
    if refusal:
        with pytest.raises(PlaitError, match=refusal):
            try_sources(workers, ALONE, loaded.data.max_rejected)
    else:
        try_sources(workers, ALONE, loaded.data.max_rejected)
