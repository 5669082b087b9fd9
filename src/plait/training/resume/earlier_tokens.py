"""The rules of `earlier_rows` that depend on the model: on its chat template, tokenizer and processor."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation, Turn
from plait.core.sample.media_source import Stills, Stored, Url, stored, unsized
from plait.core.sample.preprocessor import Preprocessor
from plait.data.media.opening import open_media
from plait.data.media.video import read_video_info
from plait.data.samples import SampleReader
from plait.models.chat.audit import REWRITTEN_ANSWER, require_nothing_lost
from plait.models.chat.escaping import any_of
from plait.models.chat.tokenizer import ChatTokenizer
from plait.models.families.idefics3 import GridPreprocessor
from plait.models.families.qwen_images import QwenPreprocessor
from plait.models.processing.placeholders import PlaceholderPreprocessor
from plait.models.processing.processor_files import bounds_whole_videos
from plait.models.processing.video import VideoTilePreprocessor

_OF_PIXELS = ("image_mean", "image_std", "rescale_factor", "resample")


def media_change(conversation: Conversation, reader: SampleReader) -> str | None:
    preprocessor = reader.preprocessor
    is_seen = conversation.images or conversation.videos
    if is_seen and isinstance(preprocessor, QwenPreprocessor) and preprocessor.processor.given.get("size"):
        return "model.processor.size is now obeyed"
    for clip in map(stored, conversation.audios):
        if _was_undecodable(clip):
            return "it was rejected for its audio's format, which is now decoded"
    for video in conversation.videos:
        if isinstance(unsized(video), Stills):
            return "every frame in its list is now shown"
        if _frames_changed(preprocessor):
            return "its video's frames are now those of the model's own video processor"
        with suppress(RowError):
            if read_video_info(video, reader.video).taken:
                return "its video's frames are now chosen by their times, since its frame rate varies"
    return None


def _was_undecodable(clip: Stored) -> bool:
    """Whether a clip is MP4, WebM or bare AAC, which 0.1.0 could not decode."""
    if isinstance(clip, Url):
        return clip.address.partition("?")[0].lower().endswith((".m4a", ".mp4", ".aac", ".webm"))
    with suppress(OSError, ValueError), open_media(clip) as stream:
        return (head := stream.read(8))[4:] == b"ftyp" or head.startswith(
            (b"\x1aE\xdf\xa3", b"\xff\xf1", b"\xff\xf9")
        )
    return False


def template_change(conversation: Conversation, preprocessor: Preprocessor) -> str | None:
    if not isinstance(preprocessor, PlaceholderPreprocessor):
        return None
    # Tools and calls were text, and the template was told nothing else of a turn.
    earlier = [
        replace(turn.with_functions_as_text(), template_variables=None, call_id="", name="")
        for turn in conversation.turns
    ]
    typed = "".join(part for turn in earlier for part in turn.content if isinstance(part, str))
    if token := _reclassified_tokens(preprocessor).search(typed):
        return f"the {token[0]} in its text gives other tokens"
    if conversation.is_document:
        return None
    chat = preprocessor.chat
    if chat.tool_tags.escaped(conversation.turns, " ") != list(conversation.turns):
        return "a tag of tool calls or results in it is now text"
    before, now = (
        _rendered(chat, each) for each in (earlier, map(chat.template.adapted, conversation.turns))
    )
    if before != now:
        return "its tools, calls or reasoning are now written by the chat template"
    return None if now is None else _answer_change(chat, conversation, now)


def _rendered(chat: ChatTokenizer, turns: Iterable[Turn]) -> str | None:
    with suppress(RowError):
        return chat.template.render(list(turns))
    return None


def _answer_change(chat: ChatTokenizer, conversation: Conversation, text: str) -> str | None:
    turns = list(map(chat.template.adapted, conversation.turns))
    answers = [at for at, turn in enumerate(turns) if turn.role == "assistant"]
    try:
        places = chat.answers.find(turns, text, answers)
        require_nothing_lost(chat.template, turns, text, places, as_prompt=False)
    except RowError as error:
        return None if str(error) == REWRITTEN_ANSWER else f"it is now rejected, since {error}"
    if len(places) < len(answers):
        return "its earlier answers are now learned in samples of their own"
    if not all(text.endswith(chat.answers.header, 0, start) for start, _ in places.values()):
        return "the end of the generation prompt is no longer learned"
    return None


@lru_cache(1)
def _reclassified_tokens(preprocessor: PlaceholderPreprocessor) -> re.Pattern[str]:
    """Matches the added tokens that a row's text could produce in 0.1.0 and cannot today, or the reverse."""
    added, chat = preprocessor.tokenizer.added_tokens_decoder.values(), preprocessor.chat
    changed = {each.content for each in added if each.special != (each.content in chat.controls)}
    return any_of(each for each in changed - {chat.end_token} if each.strip())


def _frames_changed(preprocessor: Preprocessor) -> bool:
    """Whether frames are chosen or scaled otherwise, even at a constant rate."""
    if isinstance(preprocessor, QwenPreprocessor):
        is_qwen3 = preprocessor.stamps_times and bounds_whole_videos(type(preprocessor.processor.video))
        if not is_qwen3 or any(map(preprocessor.processor.given.get, ("min_pixels", "max_pixels"))):
            return True
    elif not (isinstance(preprocessor, GridPreprocessor) and preprocessor.video):
        return isinstance(preprocessor, VideoTilePreprocessor)
    video, image = (each.to_dict() for each in (preprocessor.processor.video, preprocessor.processor.medium))
    return not all(np.array_equal(video.get(key), image.get(key)) for key in _OF_PIXELS)
