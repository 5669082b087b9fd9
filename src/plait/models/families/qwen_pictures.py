"""The Qwen-VL models' images and videos. An item is an image or two frames, and its note is its grid."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from plait.core.errors import PlaitError, RowError
from plait.core.footage import Footage
from plait.core.parts import VISION
from plait.core.preprocessor import Payload, Sample
from plait.models.pixels import as_bytes
from plait.models.processor_files import ProcessorFiles
from plait.models.spelling import Piece, Spelled, SpellingPreprocessor

_OPENING, _IMAGE, _VIDEO, _CLOSING = "<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>"
_LEAST_FRAMES = 4


class QwenPreprocessor(SpellingPreprocessor):
    def __init__(self, config: Any, processor: ProcessorFiles) -> None:
        fillers = [config.image_token_id, config.video_token_id]
        super().__init__(processor, fillers, _OPENING + _IMAGE + _CLOSING, _OPENING + _VIDEO + _CLOSING)
        self.config, vision, video = config, config.vision_config, processor.video
        self.frames_per_item, self.merged = vision.temporal_patch_size, vision.spatial_merge_size**2
        self.patch, self.step = vision.patch_size, vision.patch_size * vision.spatial_merge_size
        self.stamps_times = config.model_type == "qwen3_vl"
        """Qwen3-VL writes each pair's time in the text, and its bounds on pixels are for a whole video."""
        usual = {"shortest_edge": 128 * self.step**2, "longest_edge": 768 * self.step**2}
        size = usual | {key: value for key, value in video.get("size", {}).items() if value}
        self.video_pixels = size["shortest_edge"], size["longest_edge"]
        if not self.stamps_times:
            self.video_pixels = (
                video.get("min_pixels", size["shortest_edge"]),
                video.get("max_pixels", size["longest_edge"]),
            )
        if not processor.medium.do_resize:
            raise PlaitError(
                f"model.processor.do_resize must be true: sides must be multiples of {self.step} pixels"
            )

    def tokenize(self, *arguments: Any, **options: Any) -> Sample:
        sample = super().tokenize(*arguments, **options)
        return replace(sample, positions=self._positions(sample)) if sample.media else sample

    def spell_medium(self, extent: tuple[int, int], alone: bool) -> Spelled:
        piece = self._piece(self.scaled_size(VISION, extent))
        return Spelled(_OPENING + _IMAGE * piece.rows + _CLOSING, [piece])

    def spell_video(self, footage: Footage) -> Spelled:
        piece, groups = self._piece(self._frame_size(footage)), footage.groups(self.frames_per_item)
        if self.stamps_times:
            times = [(group[0] / footage.rate + group[-1] / footage.rate) / 2 for group in groups]
            text = "".join(f"<{time:.1f} seconds>{_OPENING}{_VIDEO * piece.rows}{_CLOSING}" for time in times)
        else:
            text = _OPENING + _VIDEO * (piece.rows * len(groups)) + _CLOSING
        return Spelled(text, [piece] * len(groups))

    def choose_frames(self, footage: Footage, fps: float, most: int) -> Sequence[int]:
        """As each one's video processor does."""
        count = min(max(int(footage.seconds * fps), _LEAST_FRAMES), most, footage.length)
        if self.stamps_times:
            return np.linspace(0, footage.length - 1, count).round().astype(int).tolist()
        count = max(1, count - count % self.frames_per_item)
        return [footage.length * at // count for at in range(count)]

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        bounds = self.processor.medium.size
        return self._within(size, bounds["shortest_edge"], bounds["longest_edge"])

    def cut(self, phase: str, medium: Any) -> Sequence[Payload]:
        return [self._resized([medium], self.scaled_size(phase, medium.size))]

    def cut_scaled(self, phase: str, image: Image) -> Sequence[Payload]:
        return [as_bytes(image)[None]]

    def cut_frames(self, footage: Footage, frames: Sequence[Image]) -> Payload:
        return self._resized(frames, self._frame_size(footage))

    def blank(self, phase: str, tokens: int) -> Payload:
        return np.zeros((1, 3, self.step, self.step * tokens // self.merged), np.uint8)

    @staticmethod
    def layout_arguments(config: Any, sample: Sample) -> dict[str, Tensor]:
        """Those from which the model works out its positions."""
        ids, items, pair = (
            torch.from_numpy(sample.input_ids),
            sample.items[VISION],
            config.vision_config.temporal_patch_size,
        )
        arguments = {
            "mm_token_type_ids": ((ids == config.image_token_id) + 2 * (ids == config.video_token_id))[None]
        }
        if images := [(1, *item.note) for item in items if not item.footage]:
            arguments["image_grid_thw"] = torch.tensor(images)
        if videos := [(item.footage, item.note) for item in items if item.footage and item.piece == 0]:
            arguments["video_grid_thw"] = torch.tensor(
                [(len(each.groups(pair)), *grid) for each, grid in videos]
            )
            if config.model_type == "qwen2_5_vl":
                arguments["second_per_grid_ts"] = torch.tensor(
                    [pair / each.sampled_rate for each, _ in videos]
                )
        return arguments

    def _positions(self, sample: Sample) -> Any:
        """From the model's own class, whose rule has changed between versions. It needs only the config."""
        model_class: Any = transformers.MODEL_MAPPING[type(self.config)]
        model = object.__new__(model_class)
        nn.Module.__init__(model)
        model.config = self.config
        arguments = self.layout_arguments(self.config, sample)
        positions, _ = model.get_rope_index(torch.from_numpy(sample.input_ids)[None], **arguments)
        return positions[:, 0].numpy()

    def _frame_size(self, footage: Footage) -> tuple[int, int]:
        (least, most), size, count = self.video_pixels, footage.size, len(footage.frames)
        video, floor = self.processor.video, int(least * 1.05)
        if not self.stamps_times:
            if video.get("cap_pixels_per_frame"):
                total = int(video.get("max_video_tokens", 128_000) * self.step**2 * 0.9)
                most = max(min(most, total * self.frames_per_item // count), floor)
            return self._within(size, least, most)
        if video.get("cap_pixels_per_frame"):
            most = count * max(min(video.get("max_video_tokens", 768) * self.step**2, most // count), floor)
        if (growth := self.step / min(size)) > 1:
            size = int(size[0] * growth), int(size[1] * growth)
        padded = math.ceil(count / self.frames_per_item) * self.frames_per_item
        return self._within(size, least / padded, most / padded)

    def _within(self, size: tuple[int, int], least: Any, most: Any) -> tuple[int, int]:
        try:
            height, width = smart_resize(size[1], size[0], self.step, least, most)
        except ValueError as error:
            raise RowError(f"the processor refused a {size[0]}x{size[1]} image: {error}") from error
        return width, height

    def _piece(self, size: tuple[int, int]) -> Piece:
        rows, columns = size[1] // self.patch, size[0] // self.patch
        return Piece(rows * columns, rows * columns // self.merged, (rows, columns))

    def _resized(self, frames: Sequence[Image], size: tuple[int, int]) -> Payload:
        resample = int(self.processor.medium.resample)
        return np.array([as_bytes(frame.resize(size, resample)) for frame in frames], np.uint8)
