"""The interface that each model family implements."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Protocol

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from plait.core.parts import PartSize
from plait.core.sample.preprocessor import Preprocessor, Sample
from plait.models.inputs import Activations, Inputs
from plait.models.weights.lazy_model import LazyModel
from plait.recipe import ModelSettings

PartInputs = TypeVar("PartInputs", bound=Inputs, default=Any)


class Part(ABC, Generic[PartInputs]):
    """A stem, a list of blocks and a head, over the modules of an unmodified Hugging Face model.

    An encoder takes `ItemInputs`. Its projector takes the same, with the encoder's output as `features`, and
    returns one hidden state for each backbone token, item after item.

    The backbone takes `TextInputs`, and returns the hidden states at their `output_positions`.

    A generator's projector takes `ItemInputs` whose `features` are the backbone's hidden states at the items'
    queries. The generator turns the projector's output into each item's loss.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        blocks: Sequence[nn.Module] = (),
        fixed: Iterable[nn.Parameter] = (),
        head_modules: Sequence[nn.Module] = (),
    ) -> None:
        self.modules = nn.ModuleList(modules)
        self.blocks, self.head_modules = list(blocks), head_modules
        self.fixed = list(fixed)
        """Parameters that never get a gradient, so that weight decay must leave them alone too."""
        self.has_dropout = True
        """Whether it trains with the dropout of its config."""
        self.compiled: Callable[..., Any] = operator.call
        """Calls a function of modules and tensors, through the compiler if the blocks are compiled."""

    @property
    def layers(self) -> Sequence[nn.Module]:
        """Its blocks, and any that its head runs."""
        return self.blocks

    @abstractmethod
    def stem(self, inputs: PartInputs) -> Activations: ...

    def resume(self, inputs: PartInputs, hidden: Tensor) -> Activations:
        """Replaces the stem at a later pipeline stage, which receives `hidden` as (tokens, width)."""
        raise NotImplementedError(f"{type(self).__name__} has no blocks")

    def run_block(self, number: int, block: Callable[..., Tensor], state: Activations) -> Activations:
        return replace(state, hidden=block(state.hidden, **state.arguments_of(number)))

    def head(self, inputs: PartInputs, state: Activations) -> Tensor:
        return state.hidden

    @property
    def inner_layers(self) -> Sequence[nn.Module]:
        """For a part without blocks: what is recomputed and compiled in their place."""
        return ()

    def __call__(self, inputs: PartInputs) -> Tensor:
        state = self.stem(inputs)
        for number, block in enumerate(self.blocks):
            state = self.run_block(number, block, state)
        return self.head(inputs, state)

    def stem_modules(self) -> list[nn.Module]:
        """The largest that hold nothing of the blocks or the head."""
        later = {*self.blocks, *self.head_modules}

        def within(module: nn.Module) -> list[nn.Module]:
            if later.isdisjoint(module.modules()):
                return [module]
            return (
                [] if module in later else [found for child in module.children() for found in within(child)]
            )

        return within(self.modules)

    def parameters(self, blocks: slice = slice(None)) -> list[nn.Parameter]:
        """A stage's parameters. A slice without a start has the stem, and one without a stop the head."""
        stem = () if blocks.start else self.stem_modules()
        owners = (*stem, *self.blocks[blocks], *(self.head_modules if blocks.stop is None else ()))
        return list(dict.fromkeys(weight for module in owners for weight in module.parameters()))


@dataclass(frozen=True)
class Model:
    parts: Mapping[str, Part]
    vocabulary: nn.Linear
    """The backbone's projection to logits, which the loss applies in chunks."""
    generator_weight: float = 0.0
    """The weight of the generator's loss, where the text's is 1."""


class ModelSource(Protocol):
    """A model of one family, opened as far as its configuration. Its weights are read only on request."""

    @property
    def tokenizer(self) -> Any: ...

    @property
    def sizes(self) -> Mapping[str, PartSize]: ...

    @property
    def has_tokens_to_learn(self) -> bool:
        """Whether it adds tokens that the model reads or says."""

    def resolved(self, settings: ModelSettings) -> ModelSettings:
        """The settings that it was opened with, and its pieces' values for those that were left open."""

    def preprocessor(self) -> Preprocessor: ...

    def lazy_model(self, seed: int = 0, dtype: torch.dtype = torch.float32) -> LazyModel:
        """The unmodified model, on the CPU. `seed` decides the weights that are new."""

    def split(self, module: Any) -> Model: ...

    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        """Each phase's payloads for one sample, as the module's own `forward` takes them."""

    def save_processor(self, folder: Path) -> None: ...
