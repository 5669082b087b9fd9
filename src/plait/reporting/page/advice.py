"""The one change that would help most, from the largest cause of idle time."""

from typing import Any

from plait.reporting.page.findings import Findings
from plait.reporting.text import CAUSES

_NEGLIGIBLE = 0.03
_LARGER_BATCH = "Raise train.global_batch, or use fewer devices, so that each has more work in a step."
_AUTO = "Set parallel.strategy=auto, and leave the layout and the schedule to the planner."


def advise(findings: Findings) -> str:
    if findings.simulation.get("fits") is False:
        return "This layout does not fit in memory. Leave it out, and plait plan will look for one that does."
    if not findings.facts:
        return "No step has been traced yet. The third is the first."
    if (unused := findings.facts["unused"]) >= _NEGLIGIBLE * (devices := findings.facts["devices"]):
        return f"The layout gives no part to {unused:,} of the {devices:,} devices. Raise a dp to use them."
    parallel = findings.facts["parallel"]
    layouts = [each for each in parallel["layout"].values() if each]
    cause, share = max(findings.idle.items(), key=lambda pair: pair[1])
    if share >= _NEGLIGIBLE:
        return f"Ranks spend {share:.0%} of their time {CAUSES[cause]}. {_remedy(cause, parallel, layouts)}"
    busy = (
        f"Ranks compute {1 - sum(findings.idle.values()):.0%} of the time, so scheduling has little to gain. "
    )
    if any(each["recompute"] in ("selective", "full") for each in layouts):
        return busy + "Some of that is recomputation: if memory allows, set recompute: none in the layout."
    return busy + "Only less work would help much: freeze a part, or show fewer pixels."


def _remedy(cause: str, parallel: dict[str, Any], layouts: list[dict[str, Any]]) -> str:
    schedule, is_automatic = parallel["schedule"], parallel["strategy"] == "auto"
    match cause:
        case "data":
            return "Raise data.workers, set data.image.decode=reduced, or decode on a data.scheduler."
        case "between steps":
            return (
                "That is mostly saving and logging: raise checkpoint.every, and keep checkpoint.background."
            )
        case "imbalance" if not (is_automatic or schedule["balance"]):
            return _AUTO
        case "pipeline" | "transfers" if not is_automatic:
            return _AUTO
        case "pipeline":
            return "Raise train.global_batch or the backbone's virtual_stages, to keep the pipeline full."
        case "tensor" if not schedule["overlap"]:
            return "Set parallel.schedule.overlap=true."
        case "tensor":
            return "Lower tp, if a deeper pipeline or more recomputation makes room for that."
        case "weights" | "gradients" if any(each["sharding"] == "full" for each in layouts):
            return "If memory allows, set sharding: optimizer in the layout."
    return _LARGER_BATCH
