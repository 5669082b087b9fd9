"""The data set formats. A new one is a module with `matches` and `read`, and a line in `FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from plait.core.sample.conversation import Conversation
from plait.data.fields.grounding import with_objects
from plait.data.fields.row_weights import row_weight
from plait.data.fields.sizes import with_row_sizes
from plait.data.fields.unused_media import refuse_unused_media
from plait.data.files.rows import Row, with_plain_keys
from plait.data.formats import alpaca, captions, chat, mmc4, nemo, obelics, pairs, text
from plait.data.formats.context import Context


@dataclass(frozen=True)
class DatasetFormat:
    """One data set format. Both functions take a row whose keys are in lower case."""

    name: str
    """Its value of `format` in a recipe."""
    keys: str
    matches: Callable[[Row], bool]
    parse: Callable[[Row, Context], Conversation]

    @property
    def has_turns(self) -> bool:
        return self.name in ("pairs", "messages", "alpaca")

    def read(self, row: Row, context: Context) -> Conversation:
        """The row's conversation, with the weight, sizes and objects that a row of any format may give."""
        weight = row_weight(row, has_turns=self.has_turns)
        conversation = with_objects(with_row_sizes(self.parse(row, context), row), row)
        return conversation if weight == 1 else replace(conversation, weight=weight)


# A row has the first format that it matches.
FORMATS = (
    DatasetFormat(
        "pairs", "'texts' or 'conversation' of user and assistant pairs", pairs.matches, pairs.read
    ),
    DatasetFormat("messages", "'messages' or 'conversations'", chat.matches, chat.read),
    DatasetFormat("obelics", "parallel 'texts' and 'images'", obelics.matches, obelics.read),
    DatasetFormat("mmc4", "'text_list' and 'image_info'", mmc4.matches, mmc4.read),
    DatasetFormat("nemo", "'audio_filepath' and 'text'", nemo.matches, nemo.read),
    DatasetFormat("alpaca", "'prompt' and 'response', or their like", alpaca.matches, alpaca.read),
    DatasetFormat("text", "'text'", text.matches, text.read),
    DatasetFormat("captions", "an image or a clip with a caption", captions.matches, captions.read),
)
BY_NAME = {each.name: each for each in FORMATS}


def format_of(row: Row) -> DatasetFormat | None:
    return next((each for each in FORMATS if each.matches(row)), None)


def read_row(row: Row, context: Context) -> Conversation:
    """Reads a row that stands alone, with no file to learn its format from."""
    row = with_plain_keys(row)
    conversation = (format_of(row) or BY_NAME["messages"]).read(row, context)
    refuse_unused_media(row, conversation, context.media_root)
    return conversation
