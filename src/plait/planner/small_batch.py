"""Whether a step has too little work to keep its devices busy."""

from plait.core.garbage_collection import without_gc
from plait.core.plan import Plan
from plait.core.shapes import BatchShape
from plait.cost.cluster import Cluster
from plait.planner.prediction import PLAYED_RANKS, play_step
from plait.schedule.assign.prices import Prices

# A batch is too small if one so many times as large would train so many times as fast.
_LARGER, _FASTER = 4, 1.25


@without_gc()
def small_batch_warning(batch: BatchShape, plan: Plan, cluster: Cluster) -> str | None:
    """The larger batch has the same samples over again, and the same plan."""
    # What a small step loses on a CPU is too uncertain to warn of, unless some rank has no sample.
    if cluster.gpu.kind == "cpu" and len(batch) >= plan.ranks:
        return None
    seconds = play_step(batch, plan, cluster, PLAYED_RANKS)[0].seconds
    if seconds < _FASTER * Prices.of(batch, plan).of_samples().sum() / plan.ranks:
        return None
    gain = _LARGER * seconds / play_step(batch.repeated(_LARGER), plan, cluster, PLAYED_RANKS)[0].seconds
    if gain < _FASTER:
        return None
    devices, fewer = (
        (f"{plan.ranks} devices", ", or use fewer devices") if plan.ranks > 1 else ("the device", "")
    )
    samples = f"{len(batch)} samples" if len(batch) > 1 else "1 sample"
    return (
        f"The batch is too small for {devices}: a step has {samples}, and "
        f"{_LARGER} times as many would train {gain:.1f} times as fast. Raise train.global_batch{fewer}."
    )
