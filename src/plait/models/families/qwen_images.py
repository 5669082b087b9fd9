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
from plait.core.parts import VISION
from plait.core.sample.boxes import BoxConvention
from plait.core.sample.conversation import Turn
from plait.core.sample.preprocessor import Payload, Sample
from plait.core.sample.sizing import UNSIZED, FinalSize, Sizing
from plait.core.sample.video_info import VideoInfo
from plait.models.processing.pixels import as_bytes
from plait.models.processing.placeholders import Piece, Spelled, SpellingPreprocessor
from plait.models.processing.processor_files import ProcessorFiles, bounds_whole_videos
from plait.models.processing.video import own_sampling, resized_frames, sampled_frames

_OPENING, _IMAGE, _VIDEO, _CLOSING = "<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>"
_BOXES = BoxConvention(
    around_box=("<|box_start|>", "<|box_end|>"), around_name=("<|object_ref_start|>", "<|object_ref_end|>")
)


class QwenPreprocessor(SpellingPreprocessor):
    def __init__(self, config: Any, processor: ProcessorFiles) -> None:
        fillers = [config.image_token_id, config.video_token_id]
        super().__init__(processor, fillers, _OPENING + _IMAGE + _CLOSING, _OPENING + _VIDEO + _CLOSING)
        self.config, self.video, vision = config, processor.video, config.vision_config
        self.frames_per_item, self.merged = vision.temporal_patch_size, vision.spatial_merge_size**2
        self.patch, self.step = vision.patch_size, vision.patch_size * vision.spatial_merge_size
        self.stamps_times = config.model_type == "qwen3_vl"
        """Qwen3-VL writes each pair's time in the text."""
        self.sampling = own_sampling(self.video)
        self.boxes = replace(_BOXES, scale=None) if config.model_type == "qwen2_5_vl" else _BOXES
        fixed = {
            "patch_size": self.patch,
            "merge_size": vision.spatial_merge_size,
            "temporal_patch_size": self.frames_per_item,
        }
        for key, taken in fixed.items():
            if processor.given.get(key, taken) != taken:
                raise PlaitError(f"model.processor.{key} must be {taken}, which the model's weights fix")
        if not processor.medium.do_resize:
            raise PlaitError(
                f"model.processor.do_resize must be true: sides must be multiples of {self.step} pixels"
            )

    def finish(self, sample: Sample, turns: Sequence[Turn], supervise_all: bool) -> Sample:
        return replace(sample, positions=self._positions(sample)) if sample.media else sample

    def spell_medium(self, extent: tuple[int, int], alone: bool) -> Spelled:
        piece = self._piece(self.scaled_size(VISION, extent))
        return Spelled(_OPENING + _IMAGE * piece.rows + _CLOSING, [piece])

    def spell_video(self, video_info: VideoInfo) -> Spelled:
        self._refuse_frames_under_min_pixels(video_info)
        piece, groups = self._piece(self._frame_size(video_info)), video_info.groups(self.frames_per_item)
        if self.stamps_times:
            times = [(video_info.time_of(group[0]) + video_info.time_of(group[-1])) / 2 for group in groups]
            text = "".join(f"<{time:.1f} seconds>{_OPENING}{_VIDEO * piece.rows}{_CLOSING}" for time in times)
        else:
            text = _OPENING + _VIDEO * (piece.rows * len(groups)) + _CLOSING
        return Spelled(text, [piece] * len(groups))

    def fit_image(self, size: tuple[int, int], sizing: Sizing) -> tuple[int, int]:
        bounds = self.processor.medium.size
        return FinalSize(*self._as_asked(size, sizing, bounds["shortest_edge"], bounds["longest_edge"]))

    def fit_video(self, video_info: VideoInfo) -> VideoInfo:
        """Where only whole pairs are sampled, a row's counts become even, as in the video processor."""
        asked, pair = video_info.sizing, self.frames_per_item
        if self._bounds_whole_videos:
            return video_info
        if asked.nframes and asked.nframes < video_info.length:
            asked = replace(asked, nframes=max(1, round(asked.nframes / pair)) * pair)
        if asked.min_frames:
            asked = replace(asked, min_frames=math.ceil(asked.min_frames / pair) * pair)
        return replace(video_info, sizing=asked)

    def choose_frames(self, video_info: VideoInfo, fps: float, most: int) -> Sequence[int]:
        least = video_info.sizing.min_frames or self.video.min_frames
        count = min(max(int(video_info.seconds * fps), least), most, video_info.length)
        if not self._bounds_whole_videos:
            count -= count % self.frames_per_item
        return sampled_frames(self.video, video_info, count) if count else [0]

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        return size if isinstance(size, FinalSize) else self.fit_image(size, UNSIZED)

    def cut(self, phase: str, medium: Any) -> Sequence[Payload]:
        size, resample = self.scaled_size(phase, medium.size), int(self.processor.medium.resample)
        return self.cut_scaled(phase, medium.resize(size, resample))

    def cut_scaled(self, phase: str, image: Image) -> Sequence[Payload]:
        return [as_bytes(image)[None]]

    def cut_frames(self, video_info: VideoInfo, frames: Sequence[Image]) -> Payload:
        return resized_frames(self.processor, frames, self._frame_size(video_info))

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
        if images := [(1, *item.note) for item in items if not item.video_info]:
            arguments["image_grid_thw"] = torch.tensor(images)
        if videos := [(item.video_info, item.note) for item in items if item.video_info and item.piece == 0]:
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

    @property
    def _bounds_whole_videos(self) -> bool:
        return bounds_whole_videos(type(self.video))

    def _refuse_frames_under_min_pixels(self, video_info: VideoInfo) -> None:
        """Qwen3-VL's video processor has no lower bound for one frame, so no export could enlarge them."""
        least, asked = self.processor.given.get("min_pixels"), video_info.sizing
        if not (least and self._bounds_whole_videos) or asked.least_pixels or asked.max_pixels:
            return
        if max(math.prod(video_info.size), math.prod(self._frame_size(video_info))) < least:
            raise RowError(
                f"its video's frames have fewer pixels than model.processor.min_pixels ({least:,}), which "
                "this model's video processor cannot obey; give model.processor.size.shortest_edge instead, "
                "which bounds each image and each whole video"
            )

    def _frame_size(self, video_info: VideoInfo) -> tuple[int, int]:
        video, asked, size, count = self.video, video_info.sizing, video_info.size, len(video_info.frames)
        least, most = video.size["shortest_edge"], video.size["longest_edge"]
        items, floor = math.ceil(count / self.frames_per_item), int(least * 1.05)
        capped = getattr(video, "cap_pixels_per_frame", False)
        if self._bounds_whole_videos:
            if capped:
                most = count * max(min(video.max_video_tokens * self.step**2, most // count), floor)
            if (growth := self.step / min(size)) > 1:
                size = int(size[0] * growth), int(size[1] * growth)
            least, most = (bound / (items * self.frames_per_item) for bound in (least, most))
        elif capped:
            total = int(getattr(video, "max_video_tokens", 128_000) * self.step**2 * 0.9)
            most = max(min(most, total * self.frames_per_item // count), floor)
        if asked.total_pixels:
            share = max(1, asked.total_pixels // items)
            asked = replace(asked, max_pixels=min(share, asked.max_pixels or share))
        return self._as_asked(size, asked, least, most)

    def _as_asked(self, size: tuple[int, int], asked: Sizing, least: float, most: float) -> tuple[int, int]:
        """A row's settings displace the processor's bounds."""
        if asked.resized:
            return self._within(asked.resized, self.step**2, asked.max_pixels or math.inf)
        if asked.max_pixels:
            return self._within(size, asked.min_pixels or min(least, asked.max_pixels), asked.max_pixels)
        return self._within(size, asked.min_pixels or least, max(most, asked.min_pixels or 0))

    def _within(self, size: tuple[int, int], least: Any, most: Any) -> tuple[int, int]:
        try:
            height, width = smart_resize(size[1], size[0], self.step, least, most)
        except ValueError as error:
            raise RowError(f"the processor refused a {size[0]}x{size[1]} image: {error}") from error
        return width, height

    def _piece(self, size: tuple[int, int]) -> Piece:
        rows, columns = size[1] // self.patch, size[0] // self.patch
        return Piece(rows * columns, rows * columns // self.merged, (rows, columns))
