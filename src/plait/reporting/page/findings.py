"""What a folder holds of a run or a simulation."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.core.errors import PlaitError
from plait.planner.trace_file import FORMAT_VERSION, Json
from plait.training.output.folder import Output, read_lines


@dataclass(frozen=True)
class Findings:
    steps: Sequence[Mapping[str, Any]]
    rejected: Sequence[Mapping[str, Any]]
    simulation: Json
    """The simulation's summary, which is empty for a run."""
    events: Sequence[Json]
    facts: Json
    """The trace's metadata. It is empty, as are the events, until a run has traced a step."""

    @property
    def idle(self) -> dict[str, float]:
        return (self.simulation or self.facts).get("idle", {})


def read_findings(folder: Path) -> Findings:
    output, summary = Output(folder), folder / "simulation.json"
    if output.metrics.is_file():
        steps, rejected = (list(read_lines(each)) for each in (output.metrics, output.rejected))
        return Findings(steps, rejected, {}, *_trace(output.trace))
    if summary.is_file():
        return Findings((), (), _json(summary), *_trace(folder / "timeline.json"))
    raise PlaitError(
        f"{folder} holds no metrics.jsonl or simulation.json; "
        "give a run's output, or the folder of plait simulate --to"
    )


def _trace(file: Path) -> tuple[Sequence[Json], Json]:
    if not file.exists():
        return (), {}
    content = _json(file)
    if (version := content["plait"]["format_version"]) != FORMAT_VERSION:
        raise PlaitError(
            f"{file} has format version {version}, but this plait reads {FORMAT_VERSION}; upgrade it"
        )
    return [event for event in content["traceEvents"] if event["ph"] == "X"], content["plait"]


def _json(file: Path) -> Json:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise PlaitError(f"{file} is damaged ({error}); remove it, or write it again") from error
