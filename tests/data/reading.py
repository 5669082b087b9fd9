"""What was read, in a form that is short to write down."""

from pathlib import Path

from plait.core.errors import RowError
from plait.core.sample.conversation import AudioSlot, ImageSlot, Turn, VideoSlot
from plait.core.sample.media_source import stored
from plait.data.media.opening import open_media

_TAGS = {ImageSlot: "[image]", AudioSlot: "[clip]", VideoSlot: "[video]"}


def spelled(conversation):
    return " | ".join(
        f"{turn.role}: {''.join(_TAGS.get(type(piece), piece) for piece in turn.content)}"
        for turn in map(Turn.with_functions_as_text, conversation.turns)
    )


def outcomes(dataset):
    """Each row spelled out, or the reason for its rejection."""
    found = []
    for index in range(len(dataset)):
        try:
            found.append(spelled(dataset.conversation(index)))
        except RowError as error:
            found.append(f"rejected: {error}")
    return found


def contents(sources):
    found = []
    for source in sources:
        with open_media(source) as stream:
            found.append(stream.read())
    return found


def names(sources):
    return [Path(stored(source)).name for source in sources]
