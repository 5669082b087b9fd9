"""The recipe's keys. Type hints are the schema, and docstrings the rows of docs/reference/recipe.md."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from plait.core.parts import (
    AUDIO,
    BACKBONE,
    IMAGE_GENERATOR,
    PART_NAMES,
    PHASE_NAMES,
    VISION,
    PartSize,
    projector_of,
)
from plait.core.phases import AttentionKernel
from plait.recipe.constraints import Count, CountOrZero, NonNegative, OneOf, Origin, Positive, Range, Share
from plait.recipe.data import DataSettings
from plait.recipe.layouts import Layout, LayoutSettings
from plait.recipe.lora import LoraSettings, PartName
from plait.recipe.pieces import (
    PIECE_KEYS,
    BackboneSettings,
    EncoderSettings,
    GeneratorSettings,
    PieceSettings,
)
from plait.strategies import AUTO, DISTTRAIN, MONOLITHIC, ORCHMLLM, Strategy, find_strategy, strategy_names

# In a mapping by part or phase, the key for all those without one of their own.
DEFAULT = "default"
_USUAL_NEW_TOKENS = 65

Beta = Annotated[float, Range(least=0, below=1)]
PhaseName = Annotated[str, OneOf(PHASE_NAMES)]
PartOrDefault = Annotated[str, OneOf((*PART_NAMES, DEFAULT))]
PhaseOrDefault = Annotated[str, OneOf((*PHASE_NAMES, DEFAULT))]
StrategyName = Annotated[str, OneOf(strategy_names)]
CostModelName = Literal["auto", "packed", "quadratic", "padded", "convolution"]


@dataclass(frozen=True)
class ModelSettings:
    """The model to start from, and which of its parts stay as they are."""

    pretrained: Origin | None = None
    """[A whole model](families.md): a folder if there is one of that name, otherwise a hub name. This or
    `backbone` is required.
    """
    backbone: BackboneSettings | None = None
    """The language model to compose a model around. Alone, it trains on text."""
    encoders: EncoderSettings = field(default_factory=EncoderSettings)
    generators: GeneratorSettings = field(default_factory=GeneratorSettings)
    processor: dict[str, Any] = field(default_factory=dict)
    """[Settings](media.md#sizes) for the model's own processor, such as `do_image_splitting: false`. A
    composed model has none: use its [pieces' settings](#pieces).
    """
    chat_template: str | None = None
    """Jinja text, in place of the model's own template."""
    freeze: tuple[PartName, ...] = ()
    """Parts whose weights stay as they are. At least one part must train."""
    lora: LoraSettings | None = None
    """[Low-rank adapters](lora.md), with `parts`, `rank`, `alpha`, `targets` and `also_train`."""
    train_new: tuple[Literal["projectors", "tokens"], ...] | None = None
    """[What is new, and so trains](models.md#what-is-new-learns) even under LoRA or in a frozen backbone: any
    of `projectors` and `tokens`. `null` is both, or in a resumed run what that began with.
    """

    @property
    def frozen(self) -> Sequence[str]:
        """The parts with no trainable weights, some of which the model may lack."""
        return [part for part in self.frozen_base if not (part == BACKBONE and self.trains_new_tokens)]

    @property
    def frozen_base(self) -> Sequence[str]:
        """The parts with no trainable weights, apart from the embeddings of new tokens."""
        if self.lora is None:
            return self.freeze
        return [part for part in PART_NAMES if part not in (*self.lora.parts, *self.fully_trained)]

    @property
    def fully_trained(self) -> Sequence[str]:
        """The parts whose own weights train under LoRA."""
        assert self.lora
        named = (*self.lora.parts, *self.lora.also_train, *self.freeze)
        new = self.new_projectors if self.train_new is None or "projectors" in self.train_new else ()
        return [*self.lora.also_train, *(part for part in new if part not in named)]

    @property
    def new_projectors(self) -> list[str]:
        """The projectors that the run creates with random weights."""
        pieces = self.pieces.items()
        return [projector_of(phase) for phase, piece in pieces if piece.pretrained or piece.is_inline]

    @property
    def freezes_vocabulary(self) -> bool:
        return BACKBONE in self.frozen_base or bool(self.lora and BACKBONE in self.lora.parts)

    @property
    def trains_new_tokens(self) -> bool:
        """Whether new tokens' embeddings train although the rest of the vocabulary is frozen.

        Only the tokenizer shows whether there are any. Until `ModelSource.resolved` has asked it, a new
        generator is taken to bring them.
        """
        if not (self.freezes_vocabulary and (self.backbone or self.pieces)):
            return False
        if self.train_new is None:
            return projector_of(IMAGE_GENERATOR) in self.new_projectors
        return "tokens" in self.train_new

    def with_new_rows(self, sizes: Mapping[str, PartSize]) -> Mapping[str, PartSize]:
        """Adds new tokens' embeddings to a frozen backbone. Their exact count does not affect a plan."""
        if BACKBONE not in self.frozen_base:
            return sizes
        backbone = sizes[BACKBONE]
        return {**sizes, BACKBONE: replace(backbone, new_rows=_USUAL_NEW_TOKENS * backbone.width)}

    @property
    def pieces(self) -> dict[str, PieceSettings]:
        """The encoders and generators that are given, by phase."""
        slots = {
            VISION: self.encoders.vision,
            AUDIO: self.encoders.audio,
            IMAGE_GENERATOR: self.generators.image,
        }
        return {phase: piece for phase, piece in slots.items() if piece}

    @property
    def inline(self) -> list[str]:
        """The keys of the pieces that have only dimensions."""
        pieces = {BACKBONE: self.backbone, **self.pieces}
        return [PIECE_KEYS[phase] for phase, piece in pieces.items() if piece and piece.is_inline]

    @property
    def origins(self) -> list[str]:
        """Every hub name or folder that the model is read from, once each."""
        holders = (self, self.backbone, *self.pieces.values())
        return list(dict.fromkeys(holder.pretrained for holder in holders if holder and holder.pretrained))


@dataclass(frozen=True)
class TrainSettings:
    """The optimisation. Nothing here depends on the devices."""

    steps: Count | None = None
    """The length of the run in optimizer steps."""
    epochs: Positive | None = None
    """The length in epochs, in place of `steps`. A fraction rounds up to a whole step. With neither, a run is
    one epoch.
    """
    global_batch: Count = 64
    """Rows per step: any number, whatever the devices. An epoch's last batch may be short."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """`adamw`, or `sgd`, which has no momentum."""
    lr: NonNegative | dict[PartOrDefault, NonNegative] = 2e-5
    """The peak learning rate, or a mapping from part to rate. A part left out takes the mapping's `default`.
    Without a `default`, a projector follows its encoder or generator.
    """
    lr_schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """`cosine`, `linear` or `constant`: the curves of transformers' `get_scheduler`. All three warm up."""
    min_lr: NonNegative = 0.0
    """What `cosine` and `linear` decay to, in every part."""
    warmup_steps: CountOrZero = 0
    """Steps over which the learning rate rises from 0. The first of them has rate 0."""
    warmup_ratio: Share = 0.0
    """The warm-up as a share of all steps, rounded up, in place of `warmup_steps`."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decay rates of AdamW's two moments."""
    weight_decay: NonNegative = 0.0
    """Weight decay skips biases and norms, which are the tensors of under two dimensions."""
    grad_clip: Positive | None = 1.0
    """The largest global gradient norm. `null` turns clipping off."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`bf16` or `fp32`. `auto` is bf16 with fp32 master weights where the hardware multiplies bf16 faster,
    otherwise fp32.
    """
    seed: Annotated[int, Range(least=0, below=2**63)] = 0
    """Seeds the order of the rows, new projectors and tokens, diffusion noise, and dropout where the model
    has it.
    """
    validate_every: Count = 100
    """Steps between validations. There is one after the last step too."""
    max_nonfinite: Count = 3
    """This many [skipped steps](failures.md#numbers-that-are-not-finite) in a row stop the run."""

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or max(1, _round_up((self.epochs or 1) * steps_per_epoch))

    def peak_lr(self, part: str) -> float:
        """The learning rate after the warm-up. A new part that has none given takes the highest."""
        if not isinstance(self.lr, dict):
            return self.lr
        rate = self.given_lr(part)
        return max(self.lr.values()) if rate is None else rate

    def given_lr(self, part: str) -> float | None:
        if not isinstance(self.lr, dict):
            return self.lr
        if DEFAULT in self.lr:
            return self.lr.get(part, self.lr[DEFAULT])
        inherited = {projector_of(phase): rate for phase, rate in self.lr.items()}
        return (inherited | self.lr).get(part)

    def learning_rate(self, part: str, step: int, total_steps: int) -> float:
        """The learning rate of a trainable part at a step counted from 0."""
        peak = self.peak_lr(part)
        warmup = self.warmup_steps or _round_up(self.warmup_ratio * total_steps)
        if step < warmup:
            return peak * step / warmup
        if self.lr_schedule == "constant":
            return peak
        progress = min(1.0, (step - warmup) / max(1, total_steps - warmup))
        left = 1 - progress if self.lr_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.min_lr + (peak - self.min_lr) * left


@dataclass(frozen=True)
class ScheduleSettings:
    """The scheduling techniques. Each that is None takes the strategy's preset."""

    balance: tuple[PhaseName, ...] | None = None
    """The phases to balance across ranks, where there is no pipeline. `null` is the preset: all under
    `orchmllm`, none under the others.
    """
    cost_model: CostModelName | dict[PhaseOrDefault, CostModelName] = "auto"
    """`packed`, `quadratic`, `padded` or `convolution`, or a mapping from phase to one of them. A phase left
    out takes the mapping's `default`, or else `auto`, which is `quadratic`.
    """
    nodewise: bool | None = None
    """Whether balancing prefers to move items within a node. `null` is the preset: on under `orchmllm`, off
    under the others.
    """
    reorder: tuple[Literal["intra", "inter"], ...] | None = None
    """Any of `intra` and `inter`. `null` is the preset: both under `disttrain`, `intra` under `auto` with a
    `tp` or `pp`, otherwise none.
    """
    bubbles: Literal["none", "coarse", "fine"] | None = None
    """`none`, `coarse` or `fine`: [which idle time is filled](bubbles.md). `null` is `fine` under `optimus`,
    and under `auto` with a `tp` or `pp`.
    """
    overlap: bool | None = None
    """Whether tensor-parallel collectives are chunked to overlap their matmuls. `null` is the preset: off
    under `monolithic` and `optimus`, on under the others.
    """
    stage_split: Literal["cost", "even"] = "cost"
    """`cost` gives a pipeline's stages equal times, and `even` gives them equal numbers of blocks."""
    local_search: bool = True
    """`false` turns the balancer's local search off."""
    lookahead: CountOrZero = 2
    """Steps solved and decoded ahead of the running one. `0` puts the solve on the critical path."""

    @property
    def is_by_phase(self) -> bool:
        """Whether it has a setting that only balancing each phase on its own can follow."""
        models = {self.cost_model_of(phase) for phase in PHASE_NAMES}
        return self.balance is not None or self.nodewise is not None or not models <= {"auto", "quadratic"}

    def cost_model_of(self, phase: str) -> CostModelName:
        if not isinstance(self.cost_model, dict):
            return self.cost_model
        return self.cost_model.get(phase, self.cost_model.get(DEFAULT, "auto"))


@dataclass(frozen=True)
class ParallelSettings:
    """How the work is spread. This changes the speed, never the gradients."""

    device_type: Literal["auto", "cuda", "cpu"] = "auto"
    """The kind of device to train on: `auto`, `cuda` or `cpu`."""
    devices: Count | Literal["auto"] = "auto"
    """The number of ranks. `auto` is every GPU, or on CPU as many ranks as the cores, the memory and the
    batch allow, up to 8.
    """
    strategy: StrategyName = "auto"
    """`auto`, `optimus`, `orchmllm`, `monolithic`, `disttrain`, or one that a package registers:
    [where the parts live](layouts.md#strategies),
    and a preset of `parallel.schedule`.
    """
    placement: Literal["auto", "shared", "separate"] = "auto"
    """`shared` or `separate`: whether the parts have the same devices."""
    microbatch_tokens: Count | Literal["auto"] = "auto"
    """The token budget of one packed microbatch, in every part. A longer sample goes alone. `auto` is
    planned: from 256 up to 1,024 on a CPU and 16,384 on a GPU, where an encoder's may be
    [joined](architecture.md#what-makes-it-fast).
    """
    layout: LayoutSettings = field(default_factory=LayoutSettings)
    """A [layout](layouts.md) for each phase. What is left out is [planned](planning.md)."""
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    compile: bool | Literal["auto"] = "auto"
    """Whether blocks go through [`torch.compile`](speed.md#compiling). `auto` is on GPUs, where it is
    [predicted to save time](planning.md#whether-to-compile).
    """
    attention: Literal["auto", AttentionKernel] = "auto"
    """A GPU's attention kernel: `fa3`, `cudnn`, `triton` or `fa2`. `auto` is the quickest on the device, and
    away from it is priced as `fa2`.
    """
    timeout_s: Annotated[float, Range(least=1, most=10**6)] = 600.0
    """[The watchdog](failures.md#the-watchdog) ends a run in which nothing moves for so long."""
    memory_check: bool | Literal["auto"] = "auto"
    """Whether [the heaviest step](failures.md#running-out-of-memory) is tried before the first. `auto` is on
    GPUs.
    """

    def compiles(self, device_type: str) -> bool:
        """Whether a long run compiles its blocks. The planner turns `auto` off in one that is too short."""
        return device_type == "cuda" if self.compile == "auto" else self.compile

    @property
    def is_pipelined(self) -> bool:
        """Whether replicas of the backbone work alone until the gradients are reduced."""
        strategy, backbone = self.settled_strategy, self._backbone
        if strategy.is_always_pipelined or backbone.pp > 1 or (strategy.fills_bubbles and backbone.tp > 1):
            return True
        return bool(self.with_preset().schedule.reorder)

    @property
    def _backbone(self) -> Layout:
        return self.layout.backbone or Layout()

    @property
    def settled_strategy(self) -> Strategy:
        """The strategy that will run. `auto` gives way to another where the other keys need that."""
        if self.strategy != "auto":
            return find_strategy(self.strategy)
        layout, reorder = self.layout, self.schedule.reorder or ()
        if self.placement == "separate" or (self.placement == "auto" and not layout.can_share(self.devices)):
            return DISTTRAIN
        needs_phases = layout.shards or not layout.nests or self.schedule.is_by_phase
        if layout.is_flat and not reorder and needs_phases:
            return ORCHMLLM
        return MONOLITHIC if layout.shards or "inter" in reorder else AUTO

    def with_preset(self) -> Self:
        """These settings with the strategy that will run, and its choice for each technique left open."""
        strategy = self.settled_strategy
        preset = _preset(strategy)
        # Without a tp or a pp there are no bubbles, and items are balanced across all ranks.
        has_bubbles = self._backbone.pp * self._backbone.tp > 1
        if strategy.assignment == "joint" and not (has_bubbles or self.schedule.reorder):
            preset |= {"reorder": (), "bubbles": "none"}
        left_open = {key: preset[key] for key in preset if getattr(self.schedule, key) is None}
        return replace(self, strategy=strategy.name, schedule=replace(self.schedule, **left_open))


def _preset(strategy: Strategy) -> dict[str, Any]:
    """The values of `parallel.schedule` that follow from a strategy's axes."""
    intra = ("intra",) if strategy.assignment in ("per_sample", "joint") else ()
    inter = ("inter",) if strategy.order == "reordered_1f1b" else ()
    bubbles = "fine" if strategy.fills_bubbles else "none"
    preset = {"reorder": (*intra, *inter), "bubbles": bubbles, "overlap": strategy.overlap}
    # Joint balancing leaves these open, since setting either asks for balancing by phase.
    if strategy.assignment != "joint":
        by_phase = strategy.assignment == "per_phase"
        preset |= {"balance": PHASE_NAMES if by_phase else (), "nodewise": by_phase}
    return preset


@dataclass(frozen=True)
class CheckpointSettings:
    """A run also saves after its last step, and when it is told to stop."""

    every: Count | None = 500
    """Steps between [checkpoints](checkpoints.md#saving), or `null`."""
    keep: Count | None = 2
    """How many of the newest checkpoints are kept. `null` keeps all."""
    background: bool = True
    """Whether training goes on while a checkpoint is written."""


@dataclass(frozen=True)
class MonitorSettings:
    """Ways to watch a run, beside the files that it always writes."""

    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Any of `tensorboard` and `wandb`, which [get every metric](watching.md#trackers)."""
    profile_steps: tuple[Count, ...] = ()
    """A first and a last step, to record with [`torch.profiler`](watching.md#the-profiler)."""


@dataclass(frozen=True)
class Recipe:
    """A whole run. `load_recipe` checks one and makes its paths absolute."""

    model: ModelSettings
    data: DataSettings
    output: Path
    """The folder that the run writes to."""
    train: TrainSettings = field(default_factory=TrainSettings)
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    monitor: MonitorSettings = field(default_factory=MonitorSettings)


def _round_up(steps: float) -> int:
    # 1.1 * 50 is a hair above 55, and must not become 56.
    return math.ceil(round(steps, 9))
