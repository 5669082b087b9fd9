"""A rehearsal below the block: the real executor, split layers and collectives, on a very narrow model.

Each product and each transfer inside a TP group lasts as long as on a slow imaginary cluster.
"""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.rehearsed.rehearse import SHORTEST_WAIT, inputs_of, recipe_of
from plait.core.parts import PartSize
from plait.core.program import Computation, Forward, Update
from plait.core.shapes import BatchShape, SampleShape
from plait.cost.cluster import Cluster, Gpu, Link
from plait.executor.executor import Executor
from plait.executor.forward_backward import Passes
from plait.loader.data_loader import PreparedStep
from plait.models.inputs import Activations
from plait.models.interface import Model, Part
from plait.models.weights.lazy_model import LazyModel
from plait.parallel import accumulating_layers
from plait.parallel.optimizer import ShardedOptimizer
from plait.parallel.parallelize import place
from plait.parallel.tensor import group as tp_group
from plait.planner.build import fill_in, make_plan
from plait.schedule.compiler import CompiledStep, compile_all
from plait.simulator.play import play
from plait.simulator.timing import ClusterTiming

WIDTH, TOKENS, PATCHES, TP = 8, 512, 64, 2


def size_of(blocks):
    weights = blocks * 12 * WIDTH**2
    return PartSize(weights, weights, blocks=blocks, width=WIDTH, heads=2, num_kv_heads=2)


SIZES = {"vision": size_of(4), "vision_projector": PartSize(0, 0), "backbone": size_of(4)}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, hidden):
        return self.o_proj(self.q_proj(hidden) + self.k_proj(hidden) + self.v_proj(hidden)), None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.fc1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.fc2 = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden):
        return self.fc2(self.fc1(self.attention(hidden)[0]))


class Narrow(Part):
    """An encoder gives a row for each item, and the backbone one for its loss."""

    def stem(self, inputs):
        rows = torch.ones(sum(inputs.lengths), WIDTH, requires_grad=True)
        return self.resume(inputs, rows + (inputs.features if len(inputs.features) else rows).mean())

    def resume(self, inputs, hidden):
        return Activations(hidden[None])

    def head(self, inputs, state):
        return state.hidden[0, : len(inputs.lengths)]


class Through(Part):
    def stem(self, inputs):
        return Activations(inputs.features)


class InsideStages(ClusterTiming):
    """Messages between stages are not delayed."""

    def computing(self, action, rank):
        return 0.0 if isinstance(action, Update) else super().computing(action, rank)

    def moving(self, sides, group):
        return 0.0, 0.0


@dataclass
class Rehearsed:
    seconds: float
    simulated: float
    idle: float
    simulated_idle: float
    spans: list
    """Each rank's transfers and slices, as a kind, a start and an end."""

    def __str__(self):
        error = self.seconds / self.simulated - 1
        idle = f"{self.idle:.1%} | {self.simulated_idle:.1%}"
        return f"{self.seconds:.2f} | {self.simulated:.2f} | {error:+.1%} | {idle}"


class SlowCluster:
    """The smallest product is the shortest wait. The link carries one transfer at a time."""

    def __init__(self, rows, moving):
        """That is of `rows` by a square matrix. A block's transfers take `moving` times its products."""
        self.flops = 2 * rows * WIDTH**2 / SHORTEST_WAIT
        self.bytes = 4 * (4 * TOKENS * WIDTH / TP) / (moving * 2 * TOKENS * 12 * WIDTH**2 / TP / self.flops)
        self.gpu = Gpu(self.flops, 2**40, 1, Link(self.bytes), Link(self.bytes))
        self.link_free = self.busy = 0.0
        self.spans = []

    def rehearse(self, keys, samples, world, *, pictures):
        sizes = SIZES if pictures else {"backbone": SIZES["backbone"]}
        batch = BatchShape.of(
            [SampleShape(TOKENS - pictures, 1, {"vision": [(PATCHES, 1)] * pictures})] * samples
        )
        devices = Cluster(self.gpu, world.node_of_rank)
        recipe = recipe_of(f"layout.backbone.tp={TP} microbatch_tokens={TOKENS} {keys}")
        recipe = fill_in(replace(recipe, train=replace(recipe.train, precision="fp32")), sizes, devices)
        plan = make_plan(recipe, sizes, devices)
        world.form_groups(plan.process_groups())
        model, program = self._placed(sizes, plan, world), compile_all(batch, plan)
        forwards = [action.microbatch for action in program[world.rank] if isinstance(action, Forward)]
        inputs = {each: inputs_of(each, batch) for each in forwards}
        executor = Executor(
            model, ShardedOptimizer(model.param_groups, recipe.train, world.device), plan, world
        )
        step = PreparedStep(CompiledStep(program[world.rank], ""), batch, batch, inputs, [])
        with self._slowing():
            dist.barrier()
            self.busy, self.spans, began = 0.0, [], time.perf_counter()
            executor.run(step, dict.fromkeys(sizes, 0.0), seed="")
            seconds, busy, spans = zip(
                *world.gather((time.perf_counter() - began, self.busy, self.spans)), strict=True
            )
        timing = InsideStages(batch, plan, devices)
        simulated, took = play(program, plan, timing).seconds, max(seconds)
        work = sum(
            timing.computing(each, 0)
            for actions in program
            for each in actions
            if isinstance(each, Computation)
        )
        return Rehearsed(
            took, simulated, 1 - sum(busy) / (took * world.size), 1 - work / (simulated * world.size), spans
        )

    def _placed(self, sizes, plan, world):
        head, parts = nn.Linear(WIDTH, 2, bias=False), {}
        for name, size in sizes.items():
            blocks, ends = [Block() for _ in range(size.blocks)], [head] * (name == "backbone")
            parts[name] = (
                Narrow([*blocks, *ends], blocks, head_modules=ends)
                if name in plan.phases
                else Through([nn.LayerNorm(1)])
            )
        lazy_model = LazyModel.of_loaded(nn.ModuleDict({name: part.modules for name, part in parts.items()}))
        return place(lazy_model, Model(parts, head), plan, (), torch.float32, world)

    def _slowing(self):
        def split_product(pairs, _, out):
            return len(out) * sum(right.numel() for _, right in pairs)

        changes = [
            (tp_group, "all_gather", self._delayed),
            (tp_group, "start_reduce_scatter", self._delayed),
            (tp_group, "_multiply", partial(self._lasting, split_product)),
            (
                accumulating_layers,
                "add_matmul",
                partial(self._lasting, lambda total, _, right: total.numel() * len(right)),
            ),
            (accumulating_layers, "linear", self._with_input_gradient),
            (Passes, "run_slice", self._recorded),
        ]
        stack = ExitStack()
        for owner, name, change in changes:
            stack.enter_context(mock.patch.object(owner, name, change(getattr(owner, name))))
        return stack

    def _delayed(self, start):
        def delayed(rows, group):
            launched = time.perf_counter()
            arrival = self.link_free = max(self.link_free, launched) + rows[1:].nbytes / self.bytes

            def wait():
                time.sleep(max(0.0, arrival - time.perf_counter()))
                self.spans.append(("collective", launched, time.perf_counter()))

            return [*start(rows, group), wait]

        return delayed

    def _lasting(self, multiplications, function):
        def slowed(*arguments):
            began = time.perf_counter()
            result = function(*arguments)
            time.sleep(max(0.0, began + 2 * multiplications(*arguments) / self.flops - time.perf_counter()))
            self.busy += time.perf_counter() - began
            return result

        return slowed

    def _with_input_gradient(self, linear):
        """For an encoder's layers, which are not split."""

        def slowed(inputs, weight, *others):
            count = inputs.shape[:-1].numel() * weight.numel()
            output = self._lasting(lambda *_: count, linear)(inputs, weight, *others)
            if output.requires_grad:
                output.register_hook(self._lasting(lambda _: count, lambda _: None))
            return output

        return slowed

    def _recorded(self, run_slice):
        def recorded(passes, whole):
            began = time.perf_counter()
            run_slice(passes, whole)
            self.spans.append(("slice", began, time.perf_counter()))

        return recorded
