"""Any model with LoRA adapters. peft puts them in and names them, so that it reads them back."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from plait.core.errors import PlaitError
from plait.core.parts import PartSize
from plait.core.sample.preprocessor import Preprocessor, Sample
from plait.models.composed.projector import seeded
from plait.models.interface import Model, ModelSource, Part
from plait.models.lora.linear import ADAPTER
from plait.models.lora.new_tokens import all_but_new_rows, layers_with_new_rows
from plait.models.weights.lazy_model import LazyModel
from plait.recipe import ModelSettings


def adapter_names(layer: str) -> tuple[str, str]:
    """The parameter names of a layer's two LoRA matrices."""
    return f"{layer}.lora_A.{ADAPTER}.weight", f"{layer}.lora_B.{ADAPTER}.weight"


class LoraSource:
    """A `ModelSource` around another."""

    def __init__(self, base: ModelSource, model: ModelSettings) -> None:
        assert model.lora
        self.base, self.settings, self.fully_trained = base, model.lora, model.fully_trained

    @property
    def tokenizer(self) -> Any:
        return self.base.tokenizer

    @property
    def sizes(self) -> Mapping[str, PartSize]:
        return self.settings.resize(self.base.sizes)

    @property
    def has_tokens_to_learn(self) -> bool:
        return self.base.has_tokens_to_learn

    def resolved(self, settings: ModelSettings) -> ModelSettings:
        return self.base.resolved(settings)

    def preprocessor(self) -> Preprocessor:
        return self.base.preprocessor()

    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        return self.base.forward_arguments(sample, items)

    def save_processor(self, folder: Path) -> None:
        self.base.save_processor(folder)

    def config(self, seed: int = 0) -> LoraConfig:
        """peft's config, with full module names, since the same short name occurs in several parts."""
        # Splitting alters a model, so this one serves only to be looked at.
        module = self.base.lazy_model(seed).module
        model, names = self.base.split(module), {each: name for name, each in module.named_modules()}
        linears = {
            part: [names[each] for each in _linears(model.parts[part], model.vocabulary)]
            for part in self.settings.parts
        }
        trained = (each for part in self.fully_trained for each in model.parts[part].modules)
        whole = [names[each] for each in trained if each in names]
        tokens = {name: list(layer.new_rows.ids) for name, layer in layers_with_new_rows(module)}
        return LoraConfig(
            r=self.settings.rank,
            lora_alpha=self.settings.alpha,  # type: ignore[arg-type]
            target_modules=_chosen(linears, self.settings.targets),
            modules_to_save=whole or None,
            trainable_token_indices=tokens or None,
        )

    def lazy_model(self, seed: int = 0, dtype: torch.dtype = torch.float32) -> LazyModel:
        lazy_model, config = self.base.lazy_model(seed, dtype), self.config(seed)
        with warnings.catch_warnings(action="ignore"):
            plain = replace(config, target_modules=list(config.target_modules or ()), modules_to_save=None)
            plain.trainable_token_indices = None
            inject_adapter_in_model(plain, lazy_model.module, ADAPTER)
        for layer in config.target_modules or ():
            down, up = map(lazy_model.module.get_parameter, adapter_names(layer))
            # peft's own distribution, but the same on every rank.
            bound = 1 / math.sqrt(down.shape[1])
            down.data.copy_(torch.from_numpy(seeded(seed, layer).uniform(-bound, bound, tuple(down.shape))))
            lazy_model.stored.update({down: down.data, up: up.data})
        return lazy_model

    def split(self, module: Any) -> Model:
        model = self.base.split(module)
        for part in (model.parts[name] for name in self.settings.parts):
            named = part.modules.named_parameters()
            adapters = {weight for name, weight in named if name.endswith(adapter_names(""))}
            part.fixed = [weight for weight in all_but_new_rows(part.modules) if weight not in adapters]
        # An adapter's file has no place for a weight outside the model's own modules.
        own = set(module.modules())
        for part in (model.parts[name] for name in self.fully_trained):
            part.fixed += [weight for each in part.modules if each not in own for weight in each.parameters()]
        return model


def _linears(part: Part, vocabulary: nn.Module) -> list[nn.Module]:
    """The Linears that can take adapters: those in a part's blocks, or all in a part without blocks."""
    fixed = set(part.fixed)
    return [
        each
        for each in nn.ModuleList(part.layers or part.modules).modules()
        if type(each) is nn.Linear and each is not vocabulary and each.weight not in fixed
    ]


def _chosen(linears: Mapping[str, Sequence[str]], targets: str | Sequence[str]) -> list[str]:
    def matches(name: str, target: str) -> bool:
        return targets == "all" or f".{name}".endswith(f".{target}")

    def kinds(names: Sequence[str]) -> str:
        return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))

    every = [name for names in linears.values() for name in names]
    if bare := next((part for part, names in linears.items() if not names), None):
        raise PlaitError(
            f"model.lora.parts has {bare}, which has no Linear; move it to model.lora.also_train"
        )
    for target in targets:
        if not any(matches(name, target) for name in every):
            raise PlaitError(
                f"model.lora.targets has {target}, which names no Linear in the blocks of "
                f"{' or '.join(linears)}. Choose among {kinds(every)}."
            )
    for part, names in linears.items():
        if not any(matches(name, target) for name in names for target in targets):
            raise PlaitError(
                f"model.lora.targets names no Linear of {part}. Add any of {kinds(names)}, "
                "or take it out of model.lora.parts."
            )
    return [name for name in every if any(matches(name, target) for target in targets)]
