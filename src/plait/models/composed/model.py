"""A composed model as transformers would write it: stock modules, one after another.

Training never runs this `forward`. It is what users call, and what the fast path is tested against.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn
from transformers.utils.generic import ModelOutput

from plait.core.errors import PlaitError
from plait.core.parts import AUDIO, IMAGE_GENERATOR, VISION, projector_of
from plait.models.composed.config import ComposedConfig
from plait.models.composed.projector import ConditionProjector, Projector
from plait.models.composed.vocabulary import DRAW, END
from plait.models.diffusion import Diffusion

ARGUMENT_OF_PHASE = {VISION: "image_items", AUDIO: "audio_items", IMAGE_GENERATOR: "target_images"}


@dataclass
class ComposedOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    text_loss: Tensor | None = None
    """The mean over supervised tokens."""
    generator_loss: Tensor | None = None
    """The mean over target images, before its weight."""


def make_projectors(config: ComposedConfig) -> dict[str, Projector]:
    width = config.language_model["hidden_size"]
    encoders, generators = config.open_encoders(), config.open_generators()
    return {phase: Projector(encoder.feature_width, width) for phase, encoder in encoders.items()} | {
        phase: ConditionProjector(width, generator.condition_width) for phase, generator in generators.items()
    }


class ComposedModel(transformers.PreTrainedModel):
    """Each child has its part's name. Items are listed in the order of their tokens, row after row."""

    config: ComposedConfig
    config_class = ComposedConfig
    _supports_sdpa = True
    tokenizer: Any
    """Only after `plait.load`."""

    def __init__(self, config: ComposedConfig) -> None:
        super().__init__(config)
        self.encoders, self.generators = config.open_encoders(), config.open_generators()
        self.backbone: Any = transformers.AutoModelForCausalLM.from_config(
            config.backbone_config(), attn_implementation=config._attn_implementation
        )
        for phase, projector in make_projectors(config).items():
            self.add_module(phase, (self.encoders | self.generators)[phase].build())
            self.add_module(projector_of(phase), projector)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Every module has initialised itself."""

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        """With the tokenizer that `plait.load` attached, without which it could not be loaded again."""
        super().save_pretrained(save_directory, *args, **options)
        if hasattr(self, "tokenizer") and options.get("is_main_process", True):
            self.tokenizer.save_pretrained(save_directory)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        image_items: Sequence[Tensor] = (),
        audio_items: Sequence[Tensor] = (),
        target_images: Sequence[Tensor] = (),
        noise_seeds: Sequence[int] | None = None,
        return_dict: bool | None = None,
        target_weights: Sequence[float] | None = None,
    ) -> ComposedOutput | tuple[Tensor, ...]:
        """`noise_seeds` fixes each target's noise, which otherwise comes from torch's generator.

        `target_weights` multiply the targets' losses before their mean is taken.
        """
        # Without labels, queries may be a prompt's earlier drawings, which need no targets.
        if labels is not None or len(target_images):
            self._check_targets(input_ids, len(target_images), noise_seeds)
        hidden = self._states(input_ids, attention_mask, image_items, audio_items)
        logits = self.backbone.lm_head(hidden)
        loss = text_loss = generator_loss = None
        if labels is not None:
            loss = text_loss = self.backbone.loss_function(logits, labels, logits.shape[-1])
        if len(target_images):
            generator, module, projector = self._generator()
            seeds = (
                torch.randint(2**62, (len(target_images),)).tolist() if noise_seeds is None else noise_seeds
            )
            conditions = projector(hidden[self._slots(input_ids, IMAGE_GENERATOR)])
            images = [image.to(hidden.device) for image in target_images]
            losses = generator.losses(module, conditions, projector.unconditional, images, seeds)
            generator_loss = (losses * losses.new_tensor(target_weights or 1.0)).mean()
            loss = generator.loss_weight * generator_loss + (0 if text_loss is None else text_loss)
        output = ComposedOutput(loss, logits, text_loss, generator_loss)
        return output.to_tuple() if return_dict is False else output

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        image_items: Sequence[Tensor] = (),
        audio_items: Sequence[Tensor] = (),
        **options: Any,
    ) -> Any:
        """The backbone's `generate`, with its options. It stops at an end token or at the draw token."""
        ids = self.config.token_ids
        defaults = {
            "eos_token_id": [*ids[END], *ids.get(DRAW, ())],
            "pad_token_id": ids[END][0],
            "suppress_tokens": [token for phase in self.config.pieces for token in ids[phase]] or None,
        }
        return self.backbone.generate(
            input_ids=input_ids,
            inputs_embeds=self._embed(input_ids, image_items, audio_items),
            attention_mask=torch.ones_like(input_ids) if attention_mask is None else attention_mask,
            **defaults | options,
        )

    @torch.no_grad()
    def draw(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        image_items: Sequence[Tensor] = (),
        audio_items: Sequence[Tensor] = (),
        *,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int = 0,
    ) -> list[Image]:
        """An image for each row of `input_ids`, which ends with the draw token."""
        generator, module, projector = self._generator()
        if input_ids[:, -1:].tolist() != [self.config.token_ids[DRAW]] * len(input_ids):
            raise PlaitError("each row of input_ids must end with the draw token; pad a batch on the left")
        queries = input_ids.new_tensor(self.config.token_ids[IMAGE_GENERATOR]).expand(len(input_ids), -1)
        if attention_mask is not None:
            attention_mask = torch.cat([attention_mask, torch.ones_like(queries)], dim=1)
        hidden = self._states(
            torch.cat([input_ids, queries], dim=1), attention_mask, image_items, audio_items
        )
        conditions = projector(hidden[:, input_ids.shape[1] :])
        return generator.sample(module, conditions, projector.unconditional, steps, guidance, seed)

    def _check_targets(self, input_ids: Tensor, targets: int, noise_seeds: Sequence[int] | None) -> None:
        if noise_seeds is not None and len(noise_seeds) != targets:
            raise PlaitError(
                f"noise_seeds has {len(noise_seeds)} seeds for {targets} target_images; give one each"
            )
        slots = int(self._slots(input_ids, IMAGE_GENERATOR).sum())
        if (slots or targets) and slots != targets * (queries := self._generator()[0].queries):
            raise PlaitError(
                f"target_images has {targets} images, but input_ids has {slots} query tokens, "
                f"at {queries} per image; take both from model.prepare"
            )

    def _generator(self) -> tuple[Diffusion, nn.Module, Any]:
        if IMAGE_GENERATOR not in self.generators:
            raise PlaitError("this model cannot draw; train one with model.generators.image")
        return self.generators[IMAGE_GENERATOR], *self._modules_of(IMAGE_GENERATOR)

    def _modules_of(self, phase: str) -> tuple[nn.Module, nn.Module]:
        return self.get_submodule(phase), self.get_submodule(projector_of(phase))

    def _slots(self, input_ids: Tensor, phase: str) -> Tensor:
        return torch.isin(input_ids, input_ids.new_tensor(self.config.token_ids.get(phase, [])))

    def _states(
        self,
        input_ids: Tensor,
        mask: Tensor | None,
        image_items: Sequence[Tensor],
        audio_items: Sequence[Tensor],
    ) -> Tensor:
        embeddings = self._embed(input_ids, image_items, audio_items)
        return self.backbone.model(inputs_embeds=embeddings, attention_mask=mask, use_cache=False)[0]

    def _embed(
        self, input_ids: Tensor, image_items: Sequence[Tensor], audio_items: Sequence[Tensor]
    ) -> Tensor:
        embeddings = self.get_input_embeddings()(input_ids)
        for phase, items in ((VISION, image_items), (AUDIO, audio_items)):
            slots, rows = self._slots(input_ids, phase), embeddings.new_empty(0)
            if len(items) and phase in self.encoders:
                module, projector = self._modules_of(phase)
                encoded = [
                    self.encoders[phase].features(module, item.to(embeddings.device)) for item in items
                ]
                rows = projector(torch.cat(encoded))
            if len(rows) != slots.sum() or len(items) > len(rows):
                raise PlaitError(
                    f"{ARGUMENT_OF_PHASE[phase]} has {len(items)} items, which do not fill the "
                    f"{slots.sum()} {phase} tokens of input_ids; take both from model.prepare"
                )
            embeddings = embeddings.masked_scatter(slots.unsqueeze(-1), rows)
        return embeddings
