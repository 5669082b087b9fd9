"""`make bench` runs every benchmark that the docs cite, and merges repeats without losing a difference."""

import re
from pathlib import Path

from benchmarks.__main__ import BENCHMARKS, arguments_of
from benchmarks.figures import merged
from tests.support.checkout import ROOT


def test_numbers_that_vary_get_their_spread():
    outputs = [
        f"| `tp: 2` fp32 | {rows} | {error} | {verdict} |\nIt took {seconds} s."
        for rows, error, verdict, seconds in [
            ("1,001", "-9.9%", "met", 3),
            ("998", "+0.5%", "missed", 3),
            ("1,014", "-1.0%", "met", 3),
        ]
    ]
    assert merged(outputs) == (
        "| `tp: 2` fp32 | 1,001 (998 to 1,014) | -1.0% (-9.9% to +0.5%) | met / missed / met |\nIt took 3 s."
    )


def test_outputs_of_different_shapes_are_all_kept():
    assert merged(["a\nb", "c"]) == "a\nb\nc"
    assert merged(["a | b", "c"]) == "a | b\nc"


def test_the_docs_cite_exactly_the_benchmarks_that_are_run():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs").rglob("*.md"))
    cited = {name for names in re.findall(r"make bench ONLY='?([\w ]+)", text) for name in names.split()}
    assert cited == set(BENCHMARKS)
    for benchmark in BENCHMARKS.values():
        module, *_ = arguments_of(benchmark, Path("inputs"), Path("runs"))
        assert (ROOT / f"{module.replace('.', '/')}.py").exists()
