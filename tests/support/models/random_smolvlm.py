"""A model of SmolVLM's architecture at any size, with seeded random weights, made without a download."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import transformers

from plait.demonstration.pieces import seeded_quietly, word_tokenizer

CHAT_TEMPLATE = (
    "<|start|>{% for turn in messages %}{{ turn.role | capitalize }}:"
    "{% for piece in turn.content %}{% if piece.type == 'image' %}<image>"
    "{% else %}{{ ' ' if loop.first }}{{ piece.text }}{% endif %}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_GRID = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_CONTROL = [
    "<|pad|>",
    "<|start|>",
    "<end_of_utterance>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
]


def save_random_model(
    folder: Path,
    *,
    words: Iterable[str],
    text: Mapping[str, Any],
    vision: Mapping[str, Any],
    merge: int,
    image_processor: Mapping[str, Any],
    tied: bool = False,
) -> None:
    """`text` and `vision` are settings of their configs; `merge` x `merge` patches make a backbone token."""
    tokenizer = word_tokenizer(
        words, [*_CONTROL, *_GRID], pad_token="<|pad|>", bos_token="<|start|>", eos_token="<end_of_utterance>"
    )
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    settings: dict[str, Any] = {
        "text_config": {"model_type": "llama", "vocab_size": len(tokenizer), **ids, **text},
        "vision_config": dict(vision),
        "scale_factor": merge,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": tokenizer.pad_token_id,
        "tie_word_embeddings": tied,
    }
    tile = vision["image_size"]
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(max_image_size={"longest_edge": tile}, **image_processor),
        tokenizer,
        image_seq_len=(tile // vision["patch_size"] // merge) ** 2,
        chat_template=CHAT_TEMPLATE,
    )
    with seeded_quietly():
        transformers.Idefics3ForConditionalGeneration(
            transformers.Idefics3Config(**settings)
        ).save_pretrained(folder)
        processor.save_pretrained(folder)
