"""The figures that tests find: the exactness tables' errors, and the losses with real weights."""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

TESTS = Path(__file__).parents[1] / "tests"
FILES = {"tables": "training/exactness/test_exact*.py", "real_weights": "cli/test_real_*.py"}


def cases_of(pattern: str) -> list[ElementTree.Element]:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        options = [f"--junitxml={report}", "-o", "junit_family=xunit1", "-o", "junit_logging=system-out"]
        command = [sys.executable, "-m", "pytest", "--numprocesses=2", "--dist=loadfile", *options]
        subprocess.run([*command, *sorted(TESTS.glob(pattern))], check=True, stdout=sys.stderr)
        return list(ElementTree.parse(report).iter("testcase"))


def show_tables(cases: list[ElementTree.Element]) -> None:
    errors = defaultdict(list)
    for found in (each for case in cases for each in case.iter("property")):
        errors[found.get("name")].append(float(found.get("value")))
    print("| table | runs | median error | worst |\n|---|---|---|---|")
    for table, found in sorted(errors.items()):
        print(f"| {table} | {len(found)} | {median(found):.1e} | {max(found):.1e} |")


def show_losses(cases: list[ElementTree.Element]) -> None:
    for case in cases:
        said = "skipped" if case.find("skipped") is not None else case.findtext("system-out", "")
        lines = [line for line in said.splitlines() if line and not line.startswith(("---", "step "))]
        print(f"- {case.get('name')}", *lines, sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=FILES)
    which = parser.parse_args().which
    (show_tables if which == "tables" else show_losses)(cases_of(FILES[which]))


if __name__ == "__main__":
    main()
