"""SmolVLM and Idefics3: a SigLIP encoder over square tiles, a pixel-shuffle projector and a Llama."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from plait.core.conversation import Turn
from plait.core.errors import PlaitError, RowError
from plait.core.parts import BACKBONE, VISION, PartSize, projector_of
from plait.core.preprocessor import Item, Payload, Sample
from plait.models.chat import ChatTokenizer
from plait.models.family import Bundle, Model, Part
from plait.models.hub import Origin
from plait.models.llama import LlamaBackbone, check_backbone, llama_size
from plait.models.pretrained import Pretrained
from plait.recipe import ModelSettings

_LONGEST_EDGE = 4096  # The image processor's own ceiling.


class Idefics3(Pretrained):
    def __init__(self, origin: Origin, config: Any, settings: ModelSettings) -> None:
        check_backbone(config.text_config, origin)
        super().__init__(origin, config, settings)

    @property
    def sizes(self) -> Mapping[str, PartSize]:
        vision, text = self.config.vision_config, self.config.text_config
        hidden, ffn, layers = vision.hidden_size, vision.intermediate_size, vision.num_hidden_layers
        stem, blocks = (
            vision.num_channels * vision.patch_size**2 * hidden,
            layers * hidden * (4 * hidden + 2 * ffn),
        )
        return {
            VISION: PartSize(
                parameters=stem + blocks,
                stem_weights=stem,
                block_weights=blocks,
                blocks=layers,
                width=hidden,
                attention_width=layers * hidden,
                heads=vision.num_attention_heads,
                key_heads=vision.num_attention_heads,
                activation_width=layers * (8 * hidden + 2 * ffn),
            ),
            projector_of(VISION): PartSize(
                parameters=self.config.scale_factor**2 * hidden * text.hidden_size,
                stem_weights=hidden * text.hidden_size,
                block_weights=0,
                activation_width=hidden,
            ),
            BACKBONE: llama_size(text, tied=self.config.tie_word_embeddings),
        }

    def _preprocessor(self) -> "TilePreprocessor":
        return TilePreprocessor(self.config, self.processor)

    def split(self, module: Any) -> Model:
        parts = {
            VISION: TileEncoder(module.model.vision_model, self.processor.image_processor),
            projector_of(VISION): Connector(module.model.connector),
            BACKBONE: LlamaBackbone(module.model.text_model, module.lm_head),
        }
        return Model(parts, vocabulary=module.lm_head)

    def forward_arguments(
        self, sample: Sample, items: Mapping[str, Sequence[torch.Tensor]]
    ) -> dict[str, Any]:
        if not items[VISION]:
            return {}
        scale, mean, deviation = _normalisation(self.processor.image_processor)
        return {"pixel_values": ((torch.stack(list(items[VISION])) * scale - mean) / deviation).unsqueeze(0)}


def _normalisation(image_processor: Any) -> tuple[float, torch.Tensor, torch.Tensor]:
    scale = image_processor.rescale_factor if image_processor.do_rescale else 1.0
    moments = (
        (image_processor.image_mean, image_processor.image_std)
        if image_processor.do_normalize
        else (0.0, 1.0)
    )
    mean, deviation = (torch.tensor(moment).view(-1, 1, 1) for moment in moments)
    return scale, mean, deviation


class TileEncoder(Part):
    """Tiles are batched rather than packed: they are all of one size, so nothing is padded."""

    def __init__(self, tower: Any, image_processor: Any) -> None:
        super().__init__([tower], tower.encoder.layers, head_modules=[tower.post_layernorm])
        self.tower = tower
        self.scale, mean, deviation = _normalisation(image_processor)
        positions = _tile_positions(tower, image_processor.max_image_size["longest_edge"])
        # As buffers, so that they move to the device with the weights.
        self.constants: Any = self.modules
        for name, tensor in {"mean": mean, "deviation": deviation, "positions": positions}.items():
            self.constants.register_buffer(name, tensor)

    def stem(self, inputs: Bundle) -> Bundle:
        embeddings, patch = self.tower.embeddings, self.tower.patch_size
        kernel, bias = embeddings.patch_embedding.weight, embeddings.patch_embedding.bias
        pixels = (
            (torch.stack(inputs["items"]) * self.scale - self.constants.mean) / self.constants.deviation
        ).to(kernel.dtype)
        # Patches do not overlap, so their convolution is a product: faster, and never in TF32.
        patches = pixels.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
        hidden = linear(patches.flatten(3).flatten(1, 2), kernel.flatten(1), bias)
        hidden = hidden + embeddings.position_embedding(self.constants.positions)
        return self.resume(inputs, hidden)

    def resume(self, inputs: Bundle, hidden: torch.Tensor) -> Bundle:
        tiles = hidden.view(len(inputs["items"]), -1, hidden.shape[-1])
        return {"hidden": tiles, "block_arguments": {"attention_mask": None}}

    def head(self, bundle: Bundle) -> Bundle:
        return {"hidden": self.tower.post_layernorm(bundle["hidden"])}


@torch.no_grad()
def _tile_positions(tower: Any, tile: int) -> torch.Tensor:
    """The position buckets that the model gives a whole tile. Asked once, as that can wait for the device."""
    seen, patches = [], tile // tower.patch_size
    with tower.embeddings.position_embedding.register_forward_pre_hook(lambda _, ids: seen.append(ids[0])):
        pixels = torch.zeros(1, 3, tile, tile, device=tower.device)
        tower.embeddings(pixels, pixels.new_ones((1, patches, patches), dtype=torch.bool))
    return seen[0]


class Connector(Part):
    def __init__(self, connector: Any) -> None:
        super().__init__([connector])
        self.connector = connector

    def stem(self, inputs: Bundle) -> Bundle:
        return {"hidden": self.connector(inputs["hidden"]).flatten(0, 1)}


class TilePreprocessor:
    """An item is one tile: those of an image's grid row by row, then the whole image scaled down."""

    def __init__(self, config: Any, processor: Any) -> None:
        self.phases: Collection[str] = (VISION,)
        self.sampling_rate = 0
        self.processor = processor
        self.chat = ChatTokenizer(processor.tokenizer, processor.chat_template, processor.image_token)
        self.opening_token = self.chat.opening_token
        self.tile = processor.image_processor.max_image_size["longest_edge"]
        patches, merge = self.tile // config.vision_config.patch_size, config.scale_factor
        self.tile_tokens, self.tile_rows = patches**2, (patches // merge) ** 2
        if not patches or patches % merge:
            raise PlaitError(
                f"model.processor.max_image_size: {self.tile} is not a multiple of "
                f"{merge * config.vision_config.patch_size} pixels, which this model's projector merges"
            )
        if processor.image_seq_len != self.tile_rows:
            raise PlaitError(
                f"a tile of {self.tile} pixels gives {self.tile_rows} tokens, but the processor expects "
                f"{processor.image_seq_len}; set model.processor.image_seq_len={self.tile_rows}"
            )

    def tokenize(
        self,
        turns: Sequence[Turn],
        image_sizes: Sequence[tuple[int, int]],
        clip_lengths: Sequence[int] = (),
        videos: Sequence[Any] = (),
        *,
        as_prompt: bool = False,
        supervise_all: bool = False,
    ) -> Sample:
        grids = [self._grid(*size) for size in image_sizes]
        prompts = [
            self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
            for rows, columns in grids
        ]
        input_ids, labels, media = self.chat.encode(
            turns, prompts, as_prompt=as_prompt, supervise_all=supervise_all
        )
        tiles = [
            (source, piece)
            for source, (rows, columns) in enumerate(grids)
            for piece in range(rows * columns + 1)
        ]
        slots = np.flatnonzero(input_ids == self.processor.image_token_id)
        if len(slots) != len(tiles) * self.tile_rows:
            raise RowError(
                f"it has {len(slots)} image tokens, but its images fill {len(tiles) * self.tile_rows}"
            )
        items = [
            Item(source, piece, self.tile_tokens, int(start), self.tile_rows)
            for (source, piece), start in zip(tiles, slots[:: self.tile_rows], strict=True)
        ]
        return Sample(input_ids, labels, {VISION: items}, media)

    def cut(self, phase: str, image: Any) -> Sequence[Payload]:
        try:
            # Bytes are a quarter of the size to pass between processes; the encoder's stem normalises them.
            output = self.processor.image_processor(
                [[image]], do_rescale=False, do_normalize=False, do_pad=False
            )
        except ValueError as error:
            raise RowError(f"the processor refused a {image.width}x{image.height} image: {error}") from error
        tiles = [np.asarray(tile, dtype=np.uint8) for tile in output["pixel_values"][0]]
        if len(tiles) != (expected := math.prod(self._grid(*image.size)) + 1):
            raise RowError(f"the processor cut an image into {len(tiles)} tiles instead of {expected}")
        return tiles

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        rows, columns = self._grid(*size)
        return max(columns, 1) * self.tile, max(rows, 1) * self.tile

    def cut_scaled(self, phase: str, image: Any) -> Sequence[Payload]:
        """The tiles in reading order, and then the whole picture."""
        columns, rows, side = image.width // self.tile, image.height // self.tile, self.tile
        tiles = [image.reduce((columns, rows))]
        if rows * columns > 1:
            corners = ((column * side, row * side) for row in range(rows) for column in range(columns))
            tiles[:0] = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [np.asarray(tile).transpose(2, 0, 1).copy() for tile in tiles]

    def blank(self, phase: str, tokens: int) -> Payload:
        return np.zeros((3, self.tile, self.tile), dtype=np.uint8)

    def spell(self, input_ids: Sequence[int]) -> str:
        return self.processor.tokenizer.decode(input_ids)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The (rows, columns) that the processor will cut, or (0, 0) for an image that stays whole.

        Its own `get_number_of_image_patches` ignores `do_resize` and skips a rounding step.
        """
        settings = self.processor.image_processor
        if not settings.do_image_splitting:
            return 0, 0
        if settings.do_resize:
            width, height = _resized(width, height, settings.size)
        width, height = _with_longest_edge(
            width, height, self.tile * math.ceil(max(width, height) / self.tile)
        )
        grid = math.ceil(height / self.tile), math.ceil(width / self.tile)
        return (0, 0) if grid == (1, 1) else grid


def _resized(width: int, height: int, size: Any) -> tuple[int, int]:
    if not (edge := size.get("longest_edge")):
        return size["width"], size["height"]
    scaled_width, scaled_height = _with_longest_edge(width, height, edge)
    if width >= height:
        width, height = edge, max(scaled_height + scaled_height % 2, 1)
    else:
        width, height = max(scaled_width + scaled_width % 2, 1), edge
    if max(width, height) > _LONGEST_EDGE:
        width, height = _with_longest_edge(width, height, _LONGEST_EDGE)
    return max(width, 1), max(height, 1)


def _with_longest_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    aspect = width / height
    return (edge, int(edge / aspect)) if width >= height else (int(edge * aspect), edge)
