"""Runs one rank's actions on tensors. It knows nothing of the strategy that ordered them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from plait.core.parts import BACKBONE
from plait.core.plan import Plan
from plait.core.program import (
    Action,
    AllGatherWeights,
    AllReduceEmbedding,
    AllReduceTensorParallel,
    AllReduceTotals,
    AllToAll,
    Backward,
    Forward,
    Post,
    Recompute,
    ReduceScatterGradients,
    SendRecv,
    Slices,
    Transfer,
    Update,
    Wait,
    WeightGradients,
)
from plait.distributed.collectives import Pending, wait_for
from plait.distributed.world import World
from plait.executor.action_timer import ActionTimer
from plait.executor.comm import Boundary
from plait.executor.forward_backward import Passes
from plait.executor.nonfinite import LossTrail
from plait.executor.out_of_memory import in_action
from plait.loader.data_loader import PreparedStep
from plait.parallel.allocation import is_out_of_memory
from plait.parallel.optimizer import ShardedOptimizer
from plait.parallel.overlap import BlockHooks, Replicas
from plait.parallel.parallelize import PlacedModel
from plait.parallel.slices import Gaps


class Totals(NamedTuple):
    text: float
    generator: float
    """The mean losses."""
    norm: float
    stopping: bool
    eager_calls: int
    """The eager calls of blocks that should have been compiled, on all ranks and in all steps so far."""

    @property
    def are_finite(self) -> bool:
        return math.isfinite(self.text + self.generator + self.norm)


@dataclass(frozen=True)
class Outcome:
    totals: Tensor
    trail: LossTrail
    action_timer: ActionTimer

    def read(self) -> Totals:
        text, generator, norm, stop_requests, eager_calls = self.totals.tolist()
        return Totals(text, generator, norm, stop_requests > 0, int(eager_calls))


@dataclass(frozen=True)
class Executor:
    model: PlacedModel
    optimizer: ShardedOptimizer
    plan: Plan
    world: World

    def run(
        self, step: PreparedStep, learning_rates: Mapping[str, float], seed: str, stop: object = False
    ) -> Outcome:
        """Nothing waits for the device. Whether to `stop` is asked late, and summed with the losses."""
        return _Step(self, step, learning_rates, seed, stop).run()


class _Step:
    def __init__(
        self,
        executor: Executor,
        step: PreparedStep,
        learning_rates: Mapping[str, float],
        seed: str,
        stop: object,
    ) -> None:
        self.step, self.stop = step, stop
        self.optimizer, self.plan, self.world = executor.optimizer, executor.plan, executor.world
        # A part whose only items failed to decode has no gradient, rather than a gradient of zero.
        self.learning_rates = {
            part: learning_rates[part]
            for part in executor.plan.trainable_parts(step.counted, self.world.rank)
        }
        model = executor.model
        self.compiled = [
            stage_module.compiled for stage_module in model.stage_modules.values() if stage_module.compiled
        ]
        for compiled in self.compiled:
            compiled.begin_step()
        self.boundary = Boundary(
            step.compiled.actions, step.batch, executor.plan, model.no_features, self.world.tensors
        )
        self.passes = Passes(model, executor.plan, step, self.boundary, seed)
        self.gaps = Gaps(self.world.device, recomputes=self.plan.backbone.recompute != "none")
        if backbone := model.stage_modules.get(BACKBONE):
            backbone.tp_context.group.in_gap = self.gaps.fill
        self.block_hooks = backbone.block_hooks if backbone else BlockHooks()
        self.replicas = Replicas(self.optimizer, self.block_hooks, step.compiled.actions)
        self.pending: dict[Transfer, Pending] = {}
        self.totals = torch.zeros(5, device=self.world.device)
        """The two losses, the squared norm, the requests to stop, and the eager calls."""

    def run(self) -> Outcome:
        action_timer = ActionTimer(self.plan, self.world)
        for action in self.step.compiled.actions:
            action_timer.begin(action)
            try:
                with torch.profiler.record_function(f"plait::{type(action).__name__}"):
                    self._perform(action)
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    raise in_action(self.world.rank, action, self.step) from error
                raise
        action_timer.mark()
        (text, generator, squared_norm, *counts), divisor = self.totals, self.step.supervised_tokens
        means = [text / divisor, generator / self.step.generated_images, squared_norm.sqrt() / divisor]
        return Outcome(torch.stack([*means, *counts]), self.passes.trail, action_timer)

    def _perform(self, action: Action) -> None:
        match action:
            case Forward(microbatch, keep):
                with torch.set_grad_enabled(keep):
                    self.passes.forward(microbatch)
                self.block_hooks.catch_up()
                self.gaps.close()
            case Recompute(microbatch):
                self.passes.forward(microbatch, again=True)
            case Backward(microbatch, _, split):
                self.replicas.prepare_for(action)
                self.passes.backward(microbatch, split=split)
                self.gaps.close()
            case WeightGradients(microbatch):
                self.passes.weight_gradients(microbatch)
            case Slices():
                self._run_or_list(action)
            case Post(transfer):
                self.pending[transfer] = self._post(transfer)
            case Wait(transfer):
                wait_for(self.pending.pop(transfer))
            case Update(parts):
                divisor, finite = self.step.supervised_tokens, self.totals.isfinite().all()
                self.optimizer.step(self.learning_rates, divisor, self.totals[2].sqrt() / divisor, finite)
                self.optimizer.clear_gradients(parts)

    def _run_or_list(self, action: Slices) -> None:
        count, run = len(action.slices), partial(self.passes.run_slice, action.whole)
        for at in range(count):
            if action.gaps:
                self.gaps.listed.append((action.gaps[at * len(action.gaps) // count], run))
            else:
                run()

    def _post(self, transfer: Transfer) -> Pending:
        match transfer:
            case AllToAll():
                return self.boundary.post(transfer)
            case SendRecv():
                return self.boundary.post_message(transfer)
            case AllReduceEmbedding():
                pair = self.world.group(self.plan.group(transfer, self.world.rank))
                return [
                    dist.all_reduce(bucket.own_gradients, group=pair, async_op=True).wait
                    for param_group, bucket in self.optimizer.buckets([BACKBONE])
                    if param_group.tied
                ]
            case AllReduceTensorParallel(part):
                return [
                    dist.all_reduce(bucket.gradients, group=param_group.tp_replicas, async_op=True).wait
                    for param_group, bucket in self.optimizer.buckets([part])
                    if param_group.tp_replicas
                ]
            case ReduceScatterGradients(part):
                return self.replicas.reduce(part)
            case AllReduceTotals(parts):
                losses = self.passes.text_loss, self.passes.generator_loss
                counts = bool(self.stop), sum(each.eager_calls for each in self.compiled)
                on_device = [losses[0].new_full((), count) for count in counts]
                self.totals = torch.stack([*losses, self.optimizer.squared_norm(parts), *on_device])
                if self.world.size == 1:
                    return []
                return [dist.all_reduce(self.totals, group=self.world.tensors, async_op=True).wait]
            case AllGatherWeights(part):
                return self.replicas.gather(part)
