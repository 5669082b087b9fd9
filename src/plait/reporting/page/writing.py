"""The page itself. It holds its script, and its policy lets it fetch nothing."""

import re
from importlib import resources
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import jinja2

from plait.core.errors import PlaitError
from plait.core.overwriting import check_replaceable
from plait.core.redaction import redact
from plait.planner.trace_file import Json
from plait.reporting.page import charts
from plait.reporting.page.advice import advise
from plait.reporting.page.findings import Findings, read_findings

_MOST_REJECTED = 200


class _Chart(NamedTuple):
    title: str
    note: str
    figure: Json
    wide: bool = False


def write_report(folder: Path) -> Path:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise PlaitError(
            f"a report needs plotly, which cannot be imported ({error}): pip install plotly"
        ) from error
    check_replaceable(file := folder / "report.html", "a report of plait's", _is_report)
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    try:
        page = template.render(
            name=folder.resolve().name, plotly=get_plotlyjs(), **_content(read_findings(folder))
        )
        file.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise PlaitError(
            f"cannot make a report in {folder} ({error}); copy it to a writable place"
        ) from error
    except (LookupError, TypeError, ValueError, ArithmeticError, jinja2.UndefinedError) as error:
        raise PlaitError(f"the files in {folder} are not as plait wrote them ({error!r})") from error
    return file


def _is_report(file: Path) -> bool:
    return bool(re.search(rb": a plait \w+</title>", file.read_bytes()))


def _content(findings: Findings) -> dict[str, Any]:
    layouts = (findings.simulation or findings.facts.get("parallel", {})).get("layout", {})
    return {
        "kind": "simulation" if findings.simulation else "run",
        "figures": _figures(findings),
        "advice": advise(findings),
        "charts": _charts(findings),
        "layouts": {name: layout for name, layout in layouts.items() if layout},
        # 0.1.0 logged URLs whole.
        "rejected": [
            {key: redact(str(value)) for key, value in each.items()}
            for each in findings.rejected[:_MOST_REJECTED]
        ],
        "rejected_count": len(findings.rejected),
    }


def _figures(findings: Findings) -> dict[str, str]:
    facts, steps, figures = findings.facts, findings.steps, {}
    if facts:
        figures = {"devices": f"{facts['devices']:,} \N{MULTIPLICATION SIGN} {facts['device']}"}
        figures["strategy"] = facts["parallel"]["strategy"]
    if simulation := findings.simulation:
        figures |= {"a step": f"{simulation['step_s']:.3g} s", "MFU": f"{simulation['mfu']:.1%}"}
        figures["peak memory"] = f"{simulation['peak_memory_gb']:.1f} GB"
    if steps:
        figures |= {
            "steps": f"{len(steps):,}",
            "median step": f"{median(line['step_s'] for line in steps):.3g} s",
        }
        figures["MFU"] = f"{fmean([line['mfu'] for line in steps], [line['step_s'] for line in steps]):.1%}"
    if findings.idle:
        figures["idle"] = f"{sum(findings.idle.values()):.1%}"
    return figures


def _charts(findings: Findings) -> list[_Chart]:
    facts, listed = findings.facts, []
    if findings.steps:
        listed += [
            _Chart("Loss", "", charts.losses(findings.steps)),
            _Chart("Throughput", "", charts.throughput(findings.steps)),
        ]
    if not facts:
        return listed
    if findings.simulation:
        step, source = "The first step, simulated.", "Simulated."
    else:
        step = f"Step {facts['step']:,}: {facts['measured_s']:.3g} s measured, "
        step += f"{facts['predicted_s']:.3g} s predicted"
        step += "." if facts["calibrated"] else " from typical rates; plait profile measures your own."
        source = f"Measured over the last {facts['idle_steps']:,} of the steps up to that one."
    if len(facts["ranks"]) < facts["devices"]:
        step += f" These are {len(facts['ranks'])} of the busiest of {facts['devices']:,} ranks."
    step += " White is idle. Drag to zoom, and double-click to go back."
    before, after = (max(facts[key]) / fmean(facts[key]) for key in ("dealt_s", "balanced_s"))
    spread = (
        f"Simulated for that step. The slowest rank has {after:.2f} times the mean load; "
        f"round-robin would give {before:.2f}."
    )
    room = f"A device has {facts['usable_bytes'] / 1e9:.3g} GB for tensors."
    return [
        *listed,
        _Chart("Timeline", step, charts.timeline(findings), wide=True),
        _Chart("Idle time", source, charts.idle(findings.idle)),
        _Chart("Load", spread, charts.loads(facts)),
        _Chart("Memory", room, charts.memory(facts)),
    ]
