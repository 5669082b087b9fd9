"""Plotly figures, as the plain data that its script takes. No text of a user's goes into them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from statistics import fmean
from typing import Any

from plait.core.arithmetic import ceil_div
from plait.planner.trace_file import LANES, Json
from plait.reporting.page.findings import Findings
from plait.reporting.text import CAUSES

# Okabe and Ito's, which stay apart for colour-blind readers.
_BLUE, _ORANGE, _GREEN, _PINK, _GREY = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#999999"
_COLOURS = {
    "backbone": _BLUE,
    "vision": _ORANGE,
    "audio": _GREEN,
    "image_generator": _PINK,
    "update": "#444444",
}
_MOST_POINTS = 2000
# With more spans than this, neighbours of one part are drawn as one.
_MOST_SPANS = 20_000
_LANE_PIXELS, _TIMELINE_PIXELS = 26, 900


def _figure(traces: Sequence[Json], x: str, y: str = "", height: int = 280, **layout: Any) -> Json:
    axes = {
        name: {"title": {"text": title}, "automargin": True, "zeroline": False} | layout.pop(name, {})
        for name, title in (("xaxis", x), ("yaxis", y))
    }
    frame = {
        "height": height,
        "margin": {"l": 50, "r": 10, "t": 30, "b": 45},
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1},
        "colorway": [_BLUE, _ORANGE, _GREEN, _PINK],
        "font": {"family": "system-ui, sans-serif"},
    }
    return {"data": traces, "layout": frame | axes | layout}


def _curve(name: str, points: Sequence[tuple[int, float]]) -> Json:
    """A long run's neighbouring steps are averaged."""
    width = ceil_div(len(points), _MOST_POINTS)
    groups = [points[first : first + width] for first in range(0, len(points), width)]
    return {
        "name": name,
        "mode": "lines" if len(groups) > 20 else "lines+markers",
        "x": [group[-1][0] for group in groups],
        "y": [fmean(value for _, value in group) for group in groups],
    }


def losses(steps: Sequence[Mapping[str, Any]]) -> Json:
    keys = ["loss", "val_loss"]
    if any(line.get("generator_loss") is not None for line in steps):
        keys += ["text_loss", "generator_loss"]
    points = {key: [(line["step"], line[key]) for line in steps if line.get(key) is not None] for key in keys}
    return _figure([_curve(key, each) for key, each in points.items() if each], "step", "loss")


def throughput(steps: Sequence[Mapping[str, Any]]) -> Json:
    points = [(line["step"], line["backbone_tokens"] / line["step_s"]) for line in steps]
    return _figure(
        [_curve("tokens/s", points)], "step", "backbone tokens a second", yaxis={"rangemode": "tozero"}
    )


def idle(shares: Mapping[str, float]) -> Json:
    causes = sorted(shares, key=shares.__getitem__)
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [shares[cause] for cause in causes],
        "y": [CAUSES[cause] for cause in causes],
        "texttemplate": "%{x:.1%}",
        "hoverinfo": "skip",
    }
    return _figure([bars], "share of all ranks' time", xaxis={"tickformat": ".0%", "rangemode": "tozero"})


def loads(facts: Json) -> Json:
    """The ranks' loads, sorted, since with thousands only the spread can be seen."""
    traces = [
        {"name": name, "x": list(range(1, len(facts[key]) + 1)), "y": sorted(facts[key], reverse=True)}
        | ({"mode": "lines"} if len(facts[key]) > 16 else {"type": "bar"})
        | {"marker": {"color": colour}}
        for key, name, colour in (("dealt_s", "round-robin", _GREY), ("balanced_s", "as scheduled", _BLUE))
    ]
    unit = "ranks" if len(facts["dealt_s"]) == facts["devices"] else "replicas"
    ticks = {"dtick": 1} if len(facts["dealt_s"]) <= 16 else {}
    axes = {"xaxis": ticks, "yaxis": {"rangemode": "tozero"}}
    return _figure(traces, f"{unit}, busiest first", "seconds of work", 280, **axes)


def memory(facts: Json) -> Json:
    measured = "measured: the whole process" if facts["device"] == "cpu" else "measured"
    traces = [
        {"type": "bar", "name": name, "x": facts["ranks"], "y": [each / 1e9 for each in facts[key]]}
        for key, name in (("predicted_bytes", "predicted: tensors"), ("measured_bytes", measured))
        if key in facts
    ]
    return _figure(traces, "rank", "GB", xaxis={"type": "category"}, showlegend=True)


def timeline(findings: Findings) -> Json:
    """A part's spans are the pieces of one thick line, which a browser draws far sooner than as many bars."""
    kinds = ("predicted",) if findings.simulation else ("measured", "predicted")
    lanes = [(int(rank), kind) for rank in findings.facts["ranks"] for kind in kinds]
    row_of = {(rank, LANES.index(kind)): row for row, (rank, kind) in enumerate(lanes)}
    events = [
        each for each in findings.events if each["cat"] in _COLOURS and (each["pid"], each["tid"]) in row_of
    ]
    crowded, parts = len(events) > _MOST_SPANS, defaultdict[str, Json](lambda: {"x": [], "y": [], "text": []})
    invisible = findings.facts["predicted_s"] / _MOST_SPANS
    for event in events:
        part, row = parts[event["cat"]], row_of[event["pid"], event["tid"]]
        start, end = round(event["ts"] / 1e6, 6), round((event["ts"] + event["dur"]) / 1e6, 6)
        if crowded and part["y"][-2:-1] == [row] and start - part["x"][-2] < invisible:
            part["x"][-2] = end
            continue
        text = event["cat"] if crowded else escape(event["args"]["action"])
        for key, values in (("x", (start, end)), ("y", (row, row)), ("text", (text, text))):
            part[key] += [*values, None]
    pixels = min(_LANE_PIXELS, max(6, _TIMELINE_PIXELS // len(lanes)))
    traces = [
        {"name": name, "mode": "lines", "line": {"color": colour, "width": 0.8 * pixels, "simplify": False}}
        | parts[name]
        | {"hovertemplate": "%{text}<br>%{x:.4f} s<extra></extra>"}
        for name, colour in _COLOURS.items()
        if name in parts
    ]
    rows = {
        "tickvals": list(range(len(lanes))),
        "ticktext": [f"rank {rank}, {kind}" if kinds[1:] else f"rank {rank}" for rank, kind in lanes],
        "tickfont": {"size": min(12, pixels)},
        "range": [len(lanes) - 0.5, -0.5],
        "fixedrange": True,
        "showgrid": False,
    }
    return _figure(traces, "seconds", "", 80 + pixels * len(lanes), yaxis=rows, showlegend=True)
