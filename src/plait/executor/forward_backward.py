"""The forward and backward passes of one step's microbatches."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from plait.core.parts import BACKBONE, ENCODERS, GENERATORS
from plait.core.plan import Plan, has_backward
from plait.core.program import Backward, Forward, Microbatch, Recompute, Slices
from plait.devices import describe
from plait.distributed.collectives import Pending, wait_for
from plait.executor.comm import Boundary
from plait.executor.loss import summed_cross_entropy
from plait.executor.nonfinite import LossTrail
from plait.loader.data_loader import PreparedStep
from plait.loader.host_to_device import InputPrefetcher
from plait.models.inputs import Activations, Inputs, TextInputs
from plait.parallel.fsdp import Step
from plait.parallel.parallelize import PlacedModel, parts_at
from plait.parallel.slices import SlicedPass

Leaf = tuple[Tensor, Callable[[Tensor], None]]
"""Rows that a pass takes, and what hands their gradient back."""
Graph = tuple[Tensor, Callable[[], Tensor]]
"""A pass's output, and what fetches its gradient."""


@dataclass(frozen=True, kw_only=True)
class _Scored(Activations):
    """The backbone's output, with the text loss and its gradient at the supervised positions."""

    loss: Tensor
    gradient: Tensor | None
    supervised: int


class Passes:
    """The graph is cut at each boundary, since the other side may be computed on another rank."""

    def __init__(
        self, model: PlacedModel, plan: Plan, step: PreparedStep, boundary: Boundary, seed: str
    ) -> None:
        self.model, self.step, self.batch, self.seed = model, step, step.batch, seed
        self.plan, self.carried = plan, boundary.carried
        self.outputs, self.gradients = boundary.outputs, boundary.gradients
        self.passes_gradients = plan.passes_gradients(step.batch)
        self.device = model.no_features.device
        self.prefetcher = InputPrefetcher(step.inputs, step.compiled.actions, self.device)
        self.text_loss, self.generator_loss = torch.zeros(2, device=self.device)
        self.trail = LossTrail()
        # The optimizer divides every gradient by the supervised tokens, where this loss wants the images.
        self.generator_scale = model.generator_weight * step.supervised_tokens / step.generated_images
        self.stages = {
            (name, stage): parts_at(name, phase, stage)
            for name, phase in plan.phases.items()
            for stage in range(len(phase.stages))
        }
        self.graphs: dict[Microbatch, Graph] = {}
        self.leaves: dict[Microbatch, list[Leaf]] = {}
        self.recomputed = {
            action.microbatch for action in step.compiled.actions if isinstance(action, Recompute)
        }
        self.sliced = {action.microbatch for action in step.compiled.actions if isinstance(action, Slices)}
        self.open: dict[Microbatch, SlicedPass] = {}
        self.deferred: dict[Microbatch, Pending] = {}

    def forward(self, microbatch: Microbatch, *, again: bool = False) -> None:
        """Run `again`, a pass only rebuilds its graph: its outputs and its loss are already out."""
        if not microbatch.members:
            self.leaves[microbatch], graph = [], self._run_dummy(microbatch)
        elif microbatch in self.sliced:
            sliced = self._opened(microbatch, again)
            while sliced.slices:
                sliced.forward_slice()
            graph = self._deliver(microbatch, sliced.state, again)
        else:
            graph = self._compute(microbatch, again)
        if torch.is_grad_enabled():
            self.graphs[microbatch] = graph
            return
        self.open.pop(microbatch, None)
        if microbatch not in self.recomputed:
            del self.leaves[microbatch]

    def backward(self, microbatch: Microbatch, *, split: bool = False) -> None:
        matrices = self.model.stage_modules[microbatch.phase].tp_context.gradients
        matrices.deferred = self.deferred.setdefault(microbatch, []) if split else None
        if microbatch in self.graphs:
            self._begin_backward(microbatch)
        matrices.deferred = None
        if sliced := self.open.pop(microbatch, None):
            while sliced.cuts:
                sliced.backward_slice()
        for leaf, hand_back in self.leaves.pop(microbatch):
            if leaf.grad is not None:
                if microbatch.stage == 0:
                    wait_for(
                        self.model.stage_modules[microbatch.phase].tp_context.group.start_summing(leaf.grad)
                    )
                hand_back(leaf.grad)

    def weight_gradients(self, microbatch: Microbatch) -> None:
        wait_for(self.deferred.pop(microbatch))

    def run_slice(self, whole: Forward | Backward) -> None:
        """Runs the next slice of a pass."""
        microbatch = whole.microbatch
        if isinstance(whole, Forward):
            with torch.set_grad_enabled(whole.keep):
                self._opened(microbatch, again=False).forward_slice()
        elif microbatch in self.graphs:
            self._begin_backward(microbatch)
        else:
            self.open[microbatch].backward_slice()

    def _begin_backward(self, microbatch: Microbatch) -> None:
        output, gradient = self.graphs.pop(microbatch)
        # Not so where a rank runs a dummy microbatch of a frozen encoder.
        if output.requires_grad:
            output.backward(gradient())

    def _inputs(self, microbatch: Microbatch, again: bool) -> Inputs:
        """Returns the loader's inputs, with what was computed elsewhere as their `features`."""
        if not again:
            self.leaves[microbatch] = self._take_leaves(microbatch)
        inputs, leaves = self.prefetcher.take(microbatch), [leaf for leaf, _ in self.leaves[microbatch]]
        if not leaves:
            return inputs
        return replace(inputs, features=leaves[0] if len(leaves) == 1 else torch.cat(leaves))

    def _compute(self, microbatch: Microbatch, again: bool) -> Graph:
        self._seed_dropout(microbatch)
        inputs = self._inputs(microbatch, again)
        state = Activations(inputs.features)
        for part, blocks in self.stages[microbatch.phase, microbatch.stage].items():
            with self._graph_for(part, microbatch):
                state = self._run_part(part, blocks, inputs, state)
        return self._deliver(microbatch, state, again, inputs.loss_weights)

    def _run_part(self, part: str, blocks: slice, inputs: Inputs, previous: Activations) -> Activations:
        finish = partial(self._text_loss, inputs) if isinstance(inputs, TextInputs) else Activations
        return self.model.stage_modules[part](replace(inputs, features=previous.hidden), blocks, finish)

    def _opened(self, microbatch: Microbatch, again: bool) -> SlicedPass:
        if microbatch not in self.open:
            (encoder, blocks), *projectors = self.stages[microbatch.phase, microbatch.stage].items()
            inputs = self._inputs(microbatch, again)
            slices = [
                [(encoder, step) for step in steps]
                for steps in self.model.stage_modules[encoder].slices(inputs, blocks)
            ]
            slices[-1] += [(part, partial(self._run_part, part, whole, inputs)) for part, whole in projectors]
            calls = [partial(self._slice, microbatch, number, steps) for number, steps in enumerate(slices)]
            self.open[microbatch] = SlicedPass(calls, Activations(inputs.features))
        return self.open[microbatch]

    def _slice(
        self, microbatch: Microbatch, number: int, steps: Sequence[tuple[str, Step]], state: Activations
    ) -> Activations:
        self._seed_dropout(microbatch, number)
        for part, step in steps:
            with self._graph_for(part, microbatch):
                state = step(state)
        return state

    def _run_dummy(self, microbatch: Microbatch) -> Graph:
        phase = microbatch.phase
        with self._graph_for(phase, microbatch):
            blocks = self.stages[phase, microbatch.stage][phase]
            output = self.model.stage_modules[phase].run_dummy(blocks, self.model.no_features)
        return output, lambda: self.model.no_features

    def _graph_for(self, part: str, microbatch: Microbatch) -> torch.set_grad_enabled:
        """No gradient passes through a frozen encoder, though its projector may train."""
        trainable = self.plan.phases[microbatch.phase].stages[microbatch.stage].trainable
        return torch.set_grad_enabled(torch.is_grad_enabled() and (part in trainable or part not in ENCODERS))

    def _take_leaves(self, microbatch: Microbatch) -> list[Leaf]:
        phase, members, stage = microbatch.phase, microbatch.members, microbatch.stage
        if stage:
            wanted = has_backward(self.plan, self.passes_gradients, microbatch.at(stage - 1))
            rows = self.carried.pop((microbatch, False)).requires_grad_(wanted)
            return [(rows, partial(self.carried.__setitem__, (microbatch, True)))]
        taken: Mapping[str, Sequence[int]] = {phase: members} if phase in GENERATORS else {}
        if phase == BACKBONE:
            taken = self.batch.items_of(members, self.batch.encoders)
        return [
            (
                self.outputs.take(name, items).requires_grad_(
                    bool(self.passes_gradients[name][list(items)].any())
                ),
                partial(self.gradients.put, name, items),
            )
            for name, items in taken.items()
        ]

    def _deliver(
        self, microbatch: Microbatch, output: Activations, again: bool, loss_weights: Tensor | None = None
    ) -> Graph:
        phase, members, hidden = microbatch.phase, microbatch.members, output.hidden
        if microbatch.stage + 1 < len(self.plan.phases[phase].stages):
            following = microbatch.at(microbatch.stage + 1)
            self.carried[following, False] = hidden.detach()
            return hidden, lambda: self.carried.pop((following, True))
        if isinstance(output, _Scored):
            return self._finish_backbone(members, output, again)
        if phase in GENERATORS:
            loss = (hidden if loss_weights is None else hidden * loss_weights).sum()
            self.generator_loss += loss.detach()
            samples = [self.step.sample_of(phase, member) for member in members]
            self.trail.add(samples, [1] * len(samples), hidden.detach(), loss.detach())
            return loss, lambda: torch.full_like(loss, self.generator_scale)
        if not again:
            self.outputs.put(phase, members, hidden.detach())
        return hidden, lambda: self._term(self.gradients.take(phase, members), phase)

    def _text_loss(self, inputs: TextInputs, hidden: Tensor) -> _Scored:
        targets, stage_module = inputs.targets, self.model.stage_modules[BACKBONE]
        loss, gradient = summed_cross_entropy(
            hidden[: len(targets)],
            self.model.vocabulary,
            targets,
            stage_module.tp_context.group,
            differentiate=hidden.requires_grad,
            weights=inputs.loss_weights,
            compiled=stage_module.compiled,
        )
        return _Scored(hidden, loss=loss, gradient=gradient, supervised=len(targets))

    def _finish_backbone(self, samples: Sequence[int], output: _Scored, again: bool) -> Graph:
        hidden, from_text, supervised = output.hidden, output.gradient, output.supervised
        generated = self.batch.items_of(samples, self.batch.generators)
        if not again:
            self.text_loss += output.loss
            self._mark_trail(samples, hidden.detach()[:supervised], output.loss)
            counts = [sum(self.outputs.sizes(phase, items)) for phase, items in generated.items()]
            for (phase, items), rows in zip(
                generated.items(), hidden.detach()[supervised:].split(counts), strict=False
            ):
                self.outputs.put(phase, items, rows)

        def gradient() -> Tensor:
            assert from_text is not None
            returned = [self._returned(phase, item) for phase, items in generated.items() for item in items]
            return torch.cat([from_text, *returned]) if returned else from_text

        return hidden, gradient

    def _mark_trail(self, samples: Sequence[int], supervised: Tensor, loss: Tensor) -> None:
        # A row that failed in decoding has no targets, whatever its shape says.
        counts = self.batch.supervised[list(samples)].tolist()
        if sum(counts) != len(supervised):
            counts, supervised = [0] * len(samples), supervised[:0]
        # The final norm spreads a bad number over its whole row.
        self.trail.add(samples, counts, supervised[:, 0].clone(), loss)

    def _returned(self, phase: str, item: int) -> Tensor:
        """The gradient of a generated item's condition. None is sent where nothing before it trains."""
        if self.passes_gradients[phase][item]:
            return self._term(self.gradients.take(phase, [item]), BACKBONE)
        return self.model.no_features.new_zeros(
            *self.outputs.sizes(phase, [item]), self.model.no_features.shape[1]
        )

    def _term(self, gradient: Tensor, phase: str) -> Tensor:
        """Inside a TP group, the gradient of rows that all its ranks have is the sum of theirs."""
        tp = self.plan.phases[phase].tp
        return gradient if tp == 1 else gradient / tp

    def _seed_dropout(self, microbatch: Microbatch, slice_: int = 0) -> None:
        """A recomputation must draw the masks that its forward pass drew."""
        generator = describe(self.device).generator
        # A TP group's ranks must also agree on masks, unless each has its own rows.
        stage_module = self.model.stage_modules[microbatch.phase]
        shard = stage_module.tp_context.group.index if stage_module.sequence_parallel else 0
        generator.manual_seed(zlib.crc32(f"{self.seed} {microbatch}".encode()) + shard + slice_)
