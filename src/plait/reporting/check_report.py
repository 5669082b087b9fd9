"""The findings of `plait data check`, for a terminal."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from plait.core.arithmetic import ceil_div
from plait.data.account import Account
from plait.data.samples import Rejection
from plait.reporting.text import plain_console, printable

_BAR_WIDTH, _CAUSES_SHOWN = 40, 20


def show_check(report: Mapping[str, Any]) -> None:
    console = plain_console()
    account = Account.of(report["files"])
    for line in account.lines_of_read():
        console.print(printable(line))
    for line in account.warnings():
        console.print(printable(line), style="yellow")
    _show_rows(console, "data.path", report)
    for part, spread in report["lengths"].items():
        _show_lengths(console, part, spread)
    if report["imbalance"]:
        console.print("\nImbalance to expect: the busiest rank's tokens over the mean", style="bold")
        table = Table("part", "ranks", "round-robin", "balanced")
        for each in report["imbalance"]:
            table.add_row(each["part"], str(each["ranks"]), f"{each['dealt']:.2f}", f"{each['balanced']:.2f}")
        console.print(table)
    if report["validation"]:
        console.print()
        _show_rows(console, "data.validation", report["validation"])
    if report["shapes"]:
        console.print(f"\nThe shapes are in {printable(report['shapes'])}")


def _show_rows(console: Console, key: str, report: Mapping[str, Any]) -> None:
    samples = "" if report["samples"] == report["accepted"] else f" as {report['samples']:,} samples"
    console.print(
        f"{key}: {report['rows']:,} rows, {report['accepted']:,} accepted{samples}, "
        f"{report['rejected']:,} rejected",
        style="bold",
    )
    for source in report["sources"] if len(report["sources"]) > 1 else ():
        console.print(
            f"  {printable(source['path'])}: {source['rows']:,} rows, {source['rejected']:,} rejected, "
            f"{source['share']:.1%} of the mix"
        )
    for cause in report["causes"][:_CAUSES_SHOWN]:
        console.print(f"\n{cause['rows']:,} rejected: {printable(cause['cause'])}", style="yellow")
        for example in cause["examples"]:
            console.print(f"  {printable(str(Rejection(**example)))}")
    if others := report["causes"][_CAUSES_SHOWN:]:
        rows = sum(cause["rows"] for cause in others)
        console.print(
            f"\n{rows:,} rejected for {len(others):,} other causes, which --json lists", style="yellow"
        )
    if report["stops_training"] and report["accepted"]:
        lost = [source["path"] for source in report["sources"] if source["rejected"] == source["rows"]]
        share = f"{report['rejected_share']:.0%} of the rows drawn are rejected, more than data.max_rejected"
        why = f"every row of {printable(lost[0])} is rejected" if lost else share
        console.print(f"\nTraining would stop: {why}", style="red")


def _show_lengths(console: Console, part: str, spread: Mapping[str, Any]) -> None:
    console.print(
        f"\n{part}: {spread['tokens']:,} tokens in {spread['samples']:,} samples; "
        f"median {spread['median']:,}, 99th percentile {spread['p99']:,}, longest {spread['max']:,}",
        style="bold",
    )
    tallest = max(each["samples"] for each in spread["histogram"])
    for each in spread["histogram"]:
        bar = "#" * ceil_div(_BAR_WIDTH * each["samples"], tallest)
        console.print(f"{each['from']:>9,} to {each['to']:<9,} {each['samples']:>11,} {bar}".rstrip())
