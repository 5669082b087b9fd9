"""A row's images and videos as one model is given them, with the row's own settings obeyed."""

from collections.abc import Sequence

from PIL.Image import Resampling

from plait.core.sample.media_source import MediaSource, Sized
from plait.core.sample.preprocessor import Payload, Preprocessor
from plait.core.sample.sizing import UNSIZED, FinalSize, capped_size
from plait.core.sample.video_info import VideoInfo
from plait.data.fields.sizes import require_room
from plait.data.media.images import cap_of, image_size, load_image
from plait.data.media.video import read_video_info
from plait.recipe import VideoSettings


def fitted_size(source: MediaSource, preprocessor: Preprocessor) -> tuple[int, int]:
    """The (width, height) at which the preprocessor is given an image."""
    if not isinstance(source, Sized):
        return image_size(source)
    require_room(source.sizing, cap_of(source), "data.image.max_pixels")
    return preprocessor.fit_image(capped_size(image_size(source), source.sizing.detail_pixels), source.sizing)


def fitted_video_info(source: MediaSource, preprocessor: Preprocessor, settings: VideoSettings) -> VideoInfo:
    video_info = read_video_info(source, settings)
    return video_info if video_info.sizing == UNSIZED else preprocessor.fit_video(video_info)


def cut_image(
    source: MediaSource, preprocessor: Preprocessor, phases: Sequence[str], *, reduced: bool
) -> dict[str, Sequence[Payload]]:
    """An image's items in each phase."""
    if reduced:
        size = fitted_size(source, preprocessor)
        scaled = {phase: preprocessor.scaled_size(phase, size) for phase in phases}
        return {phase: preprocessor.cut_scaled(phase, load_image(source, scaled[phase])) for phase in phases}
    image = load_image(source)
    if isinstance(source, Sized):
        size = fitted_size(source, preprocessor)
        image = image.resize(size, Resampling.BICUBIC)
        if isinstance(size, FinalSize):
            return {phase: preprocessor.cut_scaled(phase, image) for phase in phases}
    return {phase: preprocessor.cut(phase, image) for phase in phases}
