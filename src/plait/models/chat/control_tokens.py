"""Finds the added tokens that frame turns or stand for media, which a row's text must never produce.

The others, such as those around boxes and references, are content: a row that writes one means it.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from tokenizers import AddedToken

from plait.models.chat.template import ANSWER, QUESTION, SYSTEM, ChatTemplate


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


# A tokenizer does not say what a token is for, and its template shows only some of them.
_FRAME = _words(
    "im|s|bos|eos|eot|eom|pad|unk|(end|start|begin).?of.?(text|turn|sentence|utterance|prompt)"
    "|header|inst|sys|system|user|assistant|tool_results?|available_tools"
)
_MEDIA = _words(r"images?|img|videos?|vision|audio|row_\d+_col|query_\d+|draw")
_CONTENT = _words("b?box|ref|quad|points?|think|tool.?calls?|python_tag")


def control_tokens(
    added: Iterable[AddedToken],
    named: Mapping[str, object],
    template: ChatTemplate,
    reserved: Collection[str],
) -> set[str]:
    """`named` is the tokenizer's `special_tokens_map`. The `reserved` are control tokens in any case."""
    frames = template.attempt([QUESTION, ANSWER]) + template.attempt([SYSTEM, QUESTION], as_prompt=True)
    controls, roles = set(reserved), set(map(str, named.values()))
    for token in added:
        text = token.content
        if token.special:
            by_name = _FRAME.search(text) or _MEDIA.search(text)
            is_control = bool(by_name) or text in roles or text in frames or text in template.source
        else:  # DeepSeek's roles are such tokens, but so are the plain words that a user has added.
            is_control = text[0] in "<[" and text in frames
        if is_control and not _CONTENT.search(text):
            controls.add(text)
    return controls
