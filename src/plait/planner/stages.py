"""Cuts each phase into stages, and gives each stage its devices."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from plait.core.mesh import Mesh, side_by_side
from plait.core.parts import BACKBONE, ENCODERS, GENERATORS, PartSize, parts_of, upstream_of
from plait.core.phases import Cost, Execution, Launches, Stage
from plait.core.shapes import BatchShape
from plait.cost.cluster import Gpu, OwnKernels
from plait.cost.flops import backward_flops, forward_flops
from plait.cost.kernel_time import PartTimer
from plait.cost.measured import PassCosts, converted, fingerprint, scaled
from plait.cost.own_kernel_time import OwnTimer
from plait.planner.cuts import cut_by_cost, cut_evenly
from plait.recipe import Layout


def stage_sizes(sizes: Mapping[str, PartSize], phase: str, blocks: range) -> dict[str, PartSize]:
    """The parts that a stage holds, in the order in which they run."""
    parts = parts_of(phase) if blocks.stop == sizes[phase].blocks else (phase,)
    return {part: sizes[part].of_blocks(blocks) if part == phase else sizes[part] for part in parts}


@dataclass(frozen=True)
class Partitioner:
    sizes: Mapping[str, PartSize]
    layouts: Mapping[str, Layout]
    trainable: Collection[str]
    typical: BatchShape | None
    """The work that stages are made equal in. Without it they get equal numbers of blocks."""
    gpu: Gpu
    element_bytes: int
    execution: Execution | None = None

    def shared(self) -> dict[str, list[Stage]]:
        """Encoders ahead of the backbone and generators behind it, all on the backbone's devices."""
        phases, layout = list(self.layouts), self.layouts[BACKBONE]
        count = layout.pp * layout.virtual_stages
        chain = [(phase, block) for phase in phases for block in range(self.sizes[phase].blocks)]
        if self.typical is None:
            ahead = chain.index((BACKBONE, 0))
            stops = [ahead + run.stop for run in cut_evenly(self.sizes[BACKBONE].blocks, count)[:-1]]
            runs = list(map(range, [0, *stops], [*stops, len(chain)]))
        else:
            runs = cut_by_cost([cost for phase in phases for cost in self.block_costs(phase)], count)
        stages: dict[str, list[Stage]] = {phase: [] for phase in phases}
        for position, run in enumerate(runs):
            for phase, links in groupby(chain[run.start : run.stop], key=lambda link: link[0]):
                blocks = [block for _, block in links]
                held = range(blocks[0], blocks[-1] + 1)
                stages[phase].append(self.stage(phase, held, position % layout.pp, position))
        return stages

    def nested(self, *, generator_last: bool) -> dict[str, list[Stage]]:
        """Cuts each phase over all the devices. The backbone may leave room for a generator on its last."""
        drawing = sum(
            self._cost(phase, 0) for phase in self.layouts if generator_last and phase in GENERATORS
        )
        return {phase: self._own(phase, drawing if phase == BACKBONE else 0) for phase in self.layouts}

    def separate(self) -> dict[str, list[Stage]]:
        """Cuts each phase over its own devices."""
        return {phase: self._own(phase) for phase in self.layouts}

    def meshes(self, *, separate: bool) -> dict[str, Mesh]:
        """Each phase's mesh. Unless they are `separate`, all cover the backbone's devices."""
        own = {name: Mesh(pp=each.pp, dp=each.dp or 1, tp=each.tp) for name, each in self.layouts.items()}
        if not separate:
            devices = len(own[BACKBONE].ranks)
            return {name: replace(mesh, pp=devices // (mesh.dp * mesh.tp)) for name, mesh in own.items()}
        # The widest go first, so that TP groups stay inside nodes.
        names = sorted(own, key=lambda name: (-own[name].tp, name != BACKBONE))
        return dict(zip(names, side_by_side(own[name] for name in names), strict=True))

    def _own(self, phase: str, after: float = 0.0) -> list[Stage]:
        """`after` is further work for the last stage."""
        layout, blocks = self.layouts[phase], self.sizes[phase].blocks
        count = layout.pp * layout.virtual_stages
        costs = self.block_costs(phase)
        costs[-1] += after
        runs = cut_by_cost(costs, count) if any(costs) else cut_evenly(blocks, count)
        backbone_stages = self.layouts[BACKBONE].pp * self.layouts[BACKBONE].virtual_stages
        start = -count if phase in ENCODERS else 0 if phase == BACKBONE else backbone_stages
        return [self.stage(phase, run, at % layout.pp, start + at) for at, run in enumerate(runs)]

    def stage(self, phase: str, blocks: range, pp_rank: int = 0, position: int = 0) -> Stage:
        sizes, layout = stage_sizes(self.sizes, phase, blocks), self.layouts[phase]
        costs, matmuls = (
            self._modelled(phase, sizes, layout),
            self._timer(phase, sizes[phase], layout).matmuls,
        )
        if self.gpu.measured and (
            known := self.gpu.measured.get(fingerprint(phase, self.sizes, self.trainable))
        ):
            found = known.of_blocks(blocks, self.sizes[phase].blocks)
            plain = self._modelled(phase, sizes, Layout())
            if self.execution:
                kernel = self.gpu.measured_attention.get(phase, "fa2")
                probed = replace(self, execution=Execution(False, {phase: kernel}))
                found = converted(found, plain, probed._modelled(phase, sizes, Layout()))
            matmuls *= min(
                found.forward.linear / plain.forward.linear,
                found.backward.linear / plain.backward.linear if plain.backward.linear else math.inf,
            )
            costs = PassCosts(
                scaled(found.forward, costs.forward, plain.forward),
                scaled(found.backward, costs.backward, plain.backward),
            )
        forward, backward = Cost(), Cost()
        for part, trains, upstream in self._training(phase, sizes):
            forward += forward_flops(sizes[part])
            backward += backward_flops(sizes[part], trainable=trains, upstream_trainable=upstream)
        learning = tuple(part for part in sizes if part in self.trainable)
        return Stage(
            blocks,
            pp_rank,
            position,
            learning,
            costs.forward,
            costs.backward,
            matmuls,
            (forward, backward),
            sizes,
            self._launches(phase, sizes, layout),
        )

    def _launches(
        self, phase: str, sizes: Mapping[str, PartSize], layout: Layout
    ) -> tuple[Launches, Launches]:
        forward, backward = Launches(), Launches()
        for part, trains, upstream in self._training(phase, sizes) if self.execution else ():
            own = layout if part == phase else Layout()
            ways = self._timer(phase, sizes[part], own).launches(
                trains=trains,
                differentiates=trains or upstream,
                recompute=own.recompute or "none",
                sharded=own.sharding == "full" and own.dp != 1,
            )
            forward, backward = forward + ways[0], backward + ways[1]
        return forward, backward

    def _modelled(self, phase: str, sizes: Mapping[str, PartSize], layout: Layout) -> PassCosts:
        forward, backward = Cost(), Cost()
        for part, trains, upstream in self._training(phase, sizes):
            # A projector runs whole on every rank.
            own = layout if part == phase else Layout()
            timer = self._timer(phase, sizes[part], own)
            forward += timer.forward
            backward += timer.backward(
                trainable=trains, upstream_trainable=upstream, recompute=own.recompute or "none"
            )
        return PassCosts(forward, backward)

    def _training(self, phase: str, parts: Iterable[str]) -> Iterator[tuple[str, bool, bool]]:
        """Each part, whether it trains, and whether one before it does."""
        upstream = any(part in self.trainable for part in upstream_of(phase))
        for part in parts:
            yield part, part in self.trainable, upstream
            upstream = upstream or part in self.trainable

    def _timer(self, phase: str, size: PartSize, layout: Layout) -> PartTimer:
        arguments = self.gpu, self.element_bytes, size, layout.tp, layout.sequence_parallel is not False
        if self.execution and isinstance(self.gpu.kernels, OwnKernels):
            compiled, attention = self.execution.compiled, self.execution.attention[phase]
            return OwnTimer(*arguments, rates=self.gpu.kernels, compiled=compiled, attention=attention)
        return PartTimer(*arguments)

    def block_costs(self, phase: str) -> list[float]:
        """Each block's cost. Those between the first and the last are alike."""
        last = self.sizes[phase].blocks - 1
        costs = {block: self._cost(phase, block) for block in {0, min(1, last), last}}
        return [costs[block if block in costs else 1] for block in range(last + 1)]

    def _cost(self, phase: str, block: int) -> float:
        """A block's cost in seconds on one device."""
        if self.typical is None or not (phase == BACKBONE or phase in self.typical.items):
            return 0.0
        stage = self.stage(phase, range(block, block + 1))
        return self.layouts[phase].tp * float(
            (stage.forward + stage.backward).of_each(self.typical, phase).sum()
        )
