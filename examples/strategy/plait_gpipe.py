"""A strategy from another package. After `pip install` of this folder, set `parallel.strategy=gpipe`."""

import numpy as np

from plait.core.plan import Plan
from plait.core.shapes import BatchShape, Ints
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.order import tasks
from plait.schedule.order.one_f_one_b import Slot
from plait.strategies import Strategy


def by_length(batch: BatchShape, plan: Plan) -> Ints:
    """Hands the samples to the backbone's replicas in turn, from the longest to the shortest."""
    longest_first = np.argsort(-batch.tokens, kind="stable")
    return np.argsort(longest_first) % plan.backbone.dp


def all_forward_all_backward(group: ReplicaGroup, replica_of: Ints) -> list[tasks.Task]:
    """GPipe's order: every microbatch goes forward through every stage before any goes backward."""
    microbatches = group.global_microbatches(group.pack(replica_of))
    positions = sorted({stage.position for phase in group.phases.values() for stage in phase.stages})
    forwards = [Slot(False, position, index) for position in positions for index in range(len(microbatches))]
    backwards = [Slot(True, position, index) for _, position, index in reversed(forwards)]
    return tasks.order(microbatches, group, forwards + backwards)


GPIPE = Strategy("gpipe", placement="chained", assignment=by_length, order=all_forward_all_backward)
