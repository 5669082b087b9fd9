import json
from contextlib import nullcontext
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

import plait
from plait.core.errors import PlaitError
from plait.core.sampler.batches import Batches
from plait.data.dataset import open_datasets
from plait.data.samples import Rejection
from plait.loader.preflight import try_sources
from plait.loader.rejections import RejectionCount
from plait.models.registry import open_model
from plait.recipe import load_recipe
from plait.training.setup import start_workers
from tests.support.tiny import recipe

ALONE = SimpleNamespace(
    rank=0,
    size=1,
    gather=lambda value: [value],
    gather_nonempty=lambda value: [value] * bool(value),
    together=nullcontext,
)


def bad(rows):
    return [Rejection("a.json", row, "no image") for row in rows]


def first_excess(lost, rows, *, most=0.05, batch=10, steps=None):
    """The step at which a run stops, and why. `lost` are its bad rows, and it reads in file order."""
    count, batches = RejectionCount(rows, most, Path("log")), Batches(rows, batch, 0, shuffle=False)
    steps = steps or batches.steps_per_epoch
    for step in range(steps):
        drawn = batches.indices(step)
        rejections = bad(row for row in drawn if row in lost)
        count.add(rejections, accepted=len(drawn) - len(rejections))
        if excess := count.excess(last_step=step + 1 == steps):
            return step + 1, excess
    return None, count.summary()


def test_a_row_is_reported_in_its_first_epoch_only():
    count = RejectionCount(3, 0.5, Path("log"))
    assert count.add(bad([0, 2]), accepted=1) == bad([0, 2])
    assert count.add(bad([2, 0]), accepted=1) == []


@pytest.mark.parametrize(
    ("lost", "rows", "most", "stops"),
    [
        (1, 2, 0.05, False),
        (2, 3, 0.05, True),
        (5, 14, 0.05, False),
        (6, 14, 0.05, True),
        (6, 119, 0.05, True),
        (6, 120, 0.05, False),
        (1, 50, 0.0, True),
        (9, 10, 1.0, False),
        (10, 10, 1.0, True),
    ],
)
def test_a_tiny_set_may_lose_five_rows_but_never_most(lost, rows, most, stops):
    step, _ = first_excess(range(lost), rows, most=most, batch=rows, steps=50)
    assert step == (1 if stops else None)


@pytest.mark.parametrize("seed", range(5))
def test_whether_an_epoch_stops_does_not_depend_on_its_shuffle(seed):
    assert first_excess(set(Random(seed).sample(range(20_000), 1000)), 20_000)[0] is None
    assert first_excess(set(Random(seed).sample(range(20_000), 1001)), 20_000)[0]


def test_a_large_share_stops_a_run_early():
    step, why = first_excess(range(0, 10**6, 3), 10**6)
    assert step <= 5 and "more than data.max_rejected (0.05)" in why and "a.json, row 0: no image" in why


def test_recent_steps_are_judged_though_the_whole_is_within_the_limit():
    step, why = first_excess(range(50_000, 10**6), 10**6)
    assert 5000 < step <= 5011 and "of the last 1," in why


def test_a_short_run_is_judged_by_what_it_drew():
    assert first_excess(range(0, 10**6, 14), 10**6, steps=10)[0] == 10


def test_the_summary_has_the_share_and_the_main_cause():
    count = RejectionCount(200, 0.05, Path("log"))
    long = [Rejection("a.json", row, f"it has {row}0 tokens") for row in (3, 4)]
    count.add([*bad([1]), *long], accepted=197)
    assert count.summary() == (
        "Rejected 1.5% of the rows drawn (3 of 200). "
        "The main cause (2 of 3) is as in a.json, row 3: it has 30 tokens. They are listed in log."
    )


@pytest.mark.parametrize(
    ("data", "refusal"),
    [
        ({"path": ["good", "bad"]}, r"data\.path: every row .* of \S*bad\.jsonl .* row 0: .*does not exist"),
        ({"path": ["good", "bad"], "max_rejected": 1}, None),
        ({"path": ["good", "half"], "max_rejected": 0.2}, None),
        ({"path": ["good", ("half", 9)], "max_rejected": 0.02}, r"data\.path: 45% .*max_rejected"),
        ({"validation": ["bad"], "max_rejected": 1}, r"data\.validation: every row .*bad\.jsonl"),
        ({"validation": ["half"]}, None),
        ({"validation": ["half"], "max_rejected": 0.02}, r"data\.validation: 50% .*max_rejected"),
    ],
)
def test_sources_are_tried_before_training_as_data_check_foretells(tiny, tmp_path, data, refusal):
    turns = [{"role": "user", "content": "goat"}, {"role": "assistant", "content": "kite"}]
    good, bad = json.dumps({"messages": turns}), json.dumps({"messages": turns, "images": ["absent.png"]})
    other = good.replace("kite", "door")
    for name, lines in {"good": [other] * 10, "bad": [bad] * 2, "half": [good, bad] * 5}.items():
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
