"""Makes a model that has not been read into one rank's share of it, and reads that."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from plait.core.parts import BACKBONE, parts_of, phase_of
from plait.core.phases import Phase
from plait.core.plan import Plan
from plait.devices import describe
from plait.distributed.world import World
from plait.kernels.gelu import use_sigmoid_gelu
from plait.kernels.layer_norm import use_fp32_layer_norm
from plait.models.interface import Model, Part
from plait.models.lora.linear import make_adapters_plain
from plait.models.weights.lazy_model import LazyModel, dummy_tensor
from plait.models.weights.tensor_files import Region, read_into, shape_of, whole
from plait.parallel.accumulating_layers import accumulate_in_place
from plait.parallel.allocation import making_room
from plait.parallel.compiled_blocks import CompiledBlocks
from plait.parallel.fsdp import HEAD, STEM, ShardedParameters, ShardedPart
from plait.parallel.fused_projections import fuse_projections
from plait.parallel.optimizer import ParameterGroup
from plait.parallel.overlap import first_places
from plait.parallel.stage_module import StageModule
from plait.parallel.tensor.group import SymmetricGroup, TensorParallelGroup, has_symmetric_memory
from plait.parallel.tensor.layers import TensorParallelContext
from plait.parallel.tensor.sharding import Cut, split_layers, split_vocabulary
from plait.parallel.zero1 import FlatParameters


@dataclass(frozen=True)
class PlacedModel:
    stage_modules: Mapping[str, StageModule]
    """A module for each part of which this rank has a stage."""
    param_groups: Sequence[ParameterGroup]
    vocabulary: nn.Linear
    no_features: Tensor
    """An empty tensor with the width, type and device of the features that the backbone exchanges."""
    generator_weight: float


def parts_at(name: str, phase: Phase, stage: int) -> dict[str, slice]:
    """The parts that a stage runs, in order, each with the slice of its blocks."""
    blocks, last = phase.stages[stage].blocks, stage == len(phase.stages) - 1
    own = slice(blocks.start, None if last else blocks.stop)
    return {part: own if part == name else slice(None) for part in (parts_of(name) if last else (name,))}


def place(
    lazy_model: LazyModel,
    model: Model,
    plan: Plan,
    frozen: Collection[str],
    dtype: torch.dtype,
    world: World,
    *,
    compiling: bool = False,
) -> PlacedModel:
    """`model` is the lazy_model's module, in parts. The plan's groups must have been formed."""
    stages: dict[str, list[slice]] = {}
    for name, phase in plan.phases.items():
        for stage in phase.stages_on(world.rank):
            for part, blocks in parts_at(name, phase, stage).items():
                stages.setdefault(part, []).append(blocks)
    placer = _Placer(lazy_model, model, plan, dtype, world)
    stage_modules = {part: placer.stage_module(part, compiling) for part in stages}
    with world.together():
        param_groups = []
        for part in stages:
            with making_room(world.rank, f"the weights of the {part} part", part):
                param_groups += placer.load(part, stage_modules[part], stages[part], part in frozen)
    no_features = torch.empty(0, plan.backbone.exchanged_width, dtype=dtype, device=world.device)
    return PlacedModel(stage_modules, param_groups, model.vocabulary, no_features, model.generator_weight)


class _Placer:
    def __init__(
        self, lazy_model: LazyModel, model: Model, plan: Plan, dtype: torch.dtype, world: World
    ) -> None:
        self.stored = lazy_model.stored
        self.model = model
        self.plan = plan
        self.dtype = dtype
        self.world = world
        self.names = {parameter: name for name, parameter in lazy_model.module.named_parameters()}
        make_adapters_plain(lazy_model.module)
        self.tp_groups = _tp_groups(plan, world)
        self.vocabulary = set(model.vocabulary.parameters())
        self.cuts: dict[nn.Parameter, Cut] = {}
        self.sharded: dict[Tensor, nn.Parameter] = {}
        """The parameter that FSDP2 has put in each weight's place."""

    def stage_module(self, name: str, compiling: bool) -> StageModule:
        part, phase = self.model.parts[name], self.plan.phases.get(name)
        if phase is None:
            return StageModule(part)
        tp_context = TensorParallelContext(self.tp_groups.get(name) or TensorParallelGroup())
        if phase.tp > 1:
            self.cuts |= split_layers(part, phase.num_kv_heads, tp_context)
            if name == BACKBONE:
                self.cuts |= split_vocabulary(part, self.model.vocabulary, tp_context.group)
        stage_module = StageModule(
            part, tp_context, phase.tp > 1 and phase.sequence_parallel, phase.recompute, phase.width
        )
        if self.plan.can_slice(name):
            stage_module.allow_slices()
        if compiling:
            stage_module.compiled = part.compiled = CompiledBlocks()
            tp_context.gradients.copies_factors = True
        stage_module.wrap_inner_layers()
        return stage_module

    def load(
        self, name: str, stage_module: StageModule, stages: Sequence[slice], frozen: bool
    ) -> list[ParameterGroup]:
        """Read the stages' weights, freeze, cast, and swap in faster layers. Returns what trains."""
        part, device, places = stage_module.part, self.world.device, first_places(stage_module.part)
        held = list(dict.fromkeys(weight for blocks in stages for weight in part.parameters(blocks)))
        learning = set() if frozen else set(held) - set(part.fixed)
        # A frozen part is a fixed function, so it has no dropout either.
        part.modules.train(part.has_dropout and not frozen)
        for weight in part.modules.parameters():
            weight.requires_grad_(weight in learning)
            weight.data = torch.empty(0)
        # Buffers such as the rotary frequencies keep their fp32.
        part.modules.to(device)
        for weight in held:
            weight.data = dummy_tensor(shape_of(self._region(weight)), torch.float32)
        layers = [*part.layers, *part.inner_layers] if stage_module.compiled else []
        compiled = {each for layer in layers for each in layer.modules()}
        for root in part.modules:
            if not describe(device).is_gpu:
                (use_sigmoid_gelu if self.dtype == torch.float32 else use_fp32_layer_norm)(root, compiled)
            accumulate_in_place(root, stage_module.tp_context.gradients, compiled)

        if self.plan.shards(name):
            replicas = self.world.group(self.plan.phases[name].dp_group(self.world.rank))
            stage_module.sharded = ShardedPart(_units(part, stages), replicas, device)
            self.sharded |= stage_module.sharded.load(self._read_rows, self.dtype)
        else:
            for weight in (weight for weight in held if weight not in learning):
                weight.data = self._read(weight, torch.empty(weight.shape, dtype=self.dtype, device=device))
        param_groups = self._param_groups(
            name, {weight: places[weight] for weight in held if weight in learning}
        )
        if stage_module.compiled and not stage_module.sharded:
            for block in part.layers:
                fuse_projections(block)
            for weight in learning:
                # Autograd then adds a bf16 gradient to the fp32 one without casting it first.
                weight.grad_dtype = None
        return param_groups

    def _param_groups(self, name: str, learning: Mapping[nn.Parameter, int]) -> list[ParameterGroup]:
        """Each weight comes with the place where it is first read."""
        phase, rank = self.plan.phases[phase_of(name)], self.world.rank
        replicas = self.world.group(phase.dp_group(rank))
        pair = phase.embedding_group(rank)
        kinds: dict[tuple[bool, Sequence[int], bool], list[nn.Parameter]] = {}
        for weight in learning:
            tp_replicas, is_matrix = self._tp_replicas(weight, phase), len(self._region(weight)) > 1
            tied = bool(pair) and weight in self.vocabulary
            kinds.setdefault((is_matrix, tp_replicas, tied), []).append(weight)
        return [
            ParameterGroup(
                part=name,
                weights=[(self.names[weight], self._region(weight)) for weight in members],
                store=ShardedParameters([self.sharded[weight] for weight in members], replicas)
                if self.plan.shards(name)
                else FlatParameters(
                    {weight: learning[weight] for weight in members},
                    self._read,
                    self.dtype,
                    self.world.device,
                    replicas.rank(),
                    replicas.size(),
                ),
                decays=is_matrix,
                counts=tp_replicas[0] == rank and not (tied and pair[1] == rank),
                replicas=replicas,
                tp_replicas=self.world.group(tp_replicas) if len(tp_replicas) > 1 else None,
                tied=tied,
            )
            for (is_matrix, tp_replicas, tied), members in kinds.items()
        ]

    def _tp_replicas(self, weight: nn.Parameter, phase: Phase) -> Sequence[int]:
        rank = self.world.rank
        if weight not in self.cuts:
            return phase.tp_group(rank)
        return phase.kv_group(rank) if self.cuts[weight].by_kv_heads else (rank,)

    def _region(self, weight: nn.Parameter) -> Region:
        return self.cuts[weight].region if weight in self.cuts else whole(self.stored[weight].shape)

    def _read(self, weight: nn.Parameter, target: Tensor) -> Tensor:
        return read_into(target, self.stored[weight], self._region(weight))

    def _read_rows(self, weight: nn.Parameter, rows: slice, target: Tensor) -> Tensor:
        first, *others = self._region(weight)
        region = slice(first.start + rows.start, first.start + rows.stop), *others
        return read_into(target, self.stored[weight], region)


def _tp_groups(plan: Plan, world: World) -> dict[str, TensorParallelGroup]:
    """A phase's are all of one kind, since the kinds differ in which rows a rank hands to the next stage."""
    groups, able = {}, {}
    for name, phase in plan.phases.items():
        if phase.tp > 1 and phase.stages_on(world.rank):
            ranks = phase.tp_group(world.rank)
            groups[name], nodes = world.group(ranks), {plan.node_of_rank[rank] for rank in ranks}
            # Symmetric memory's operations are those of sequence parallelism.
            wanted = plan.overlap and phase.sequence_parallel and len(nodes) == 1
            with world.watchdog.timed("tries symmetric memory"):
                able[name] = wanted and has_symmetric_memory(
                    groups[name], world.device, phase.width * plan.element_bytes
                )
    everywhere = world.gather(able)
    return {
        name: SymmetricGroup(group)
        if all(each.get(name, True) for each in everywhere)
        else TensorParallelGroup(group, chunks=plan.chunks)
        for name, group in groups.items()
    }


def _units(part: Part, stages: Sequence[slice]) -> dict[Hashable, Sequence[nn.Module]]:
    units: dict[Hashable, Sequence[nn.Module]] = {}
    for blocks in stages:
        units |= {} if blocks.start else {STEM: part.stem_modules()}
        units |= {block: [block] for block in part.blocks[blocks]}
        units |= {HEAD: part.head_modules} if blocks.stop is None else {}
    return units
