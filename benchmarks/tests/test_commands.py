"""The docs and `make bench` name the same benchmarks, and all of them exist."""

import re
from importlib.util import find_spec
from pathlib import Path

from benchmarks.__main__ import BENCHMARKS, arguments_of
from benchmarks.figures import spread
from tests.support.checkout import ROOT

DOCS = "".join(page.read_text("utf-8") for page in (ROOT / "docs").rglob("*.md"))


def test_a_figure_has_a_spread_only_if_it_was_repeated():
    assert spread([3, 1, 2]) == "2.00 (1.00 to 3.00)"
    assert spread([3]) == "3.00"


def test_the_docs_list_exactly_the_benchmarks_that_are_run():
    table = re.search(r"(?m)^\| `ONLY` .*\n(\|.*\n)+", DOCS)[0]
    assert re.findall(r"(?m)^\| `([a-z]+)` \|", table) == list(BENCHMARKS)


def test_every_module_that_is_run_or_cited_exists():
    commands = [command for benchmark in BENCHMARKS.values() for command in benchmark.commands]
    run = [arguments_of(command, Path("inputs"), Path("runs"))[0] for command in commands]
    cited = re.findall(r"python -m (benchmarks[\w.]*)", DOCS)
    assert cited
    assert [module for module in run + cited if not find_spec(module)] == []
