"""Asks a trained model one question, which it answers with text or a generated image."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import ExifTags, Image
from torch import Tensor

from plait.core.errors import PlaitError
from plait.core.overwriting import check_replaceable
from plait.core.parts import IMAGE_GENERATOR
from plait.core.sample.conversation import Conversation, ImageSlot, Turn
from plait.inference.loading import load_model, read_row
from plait.models.composed.model import ComposedModel
from plait.models.composed.vocabulary import DRAW
from plait.models.weights.hub import quiet_transformers

File = str | os.PathLike[str]
# Marks where an answer has an image, as in rows of training data.
_IMAGE = "<image>"
# Goes into a generated image's EXIF data, to tell it from a file that must not be replaced.
_SOFTWARE = "plait"


@dataclass(frozen=True)
class _Reply:
    text: str
    ids: Tensor
    """The prompt's tokens, followed by the reply's."""
    wants_to_draw: bool


def ask(
    model: Any,
    prompt: str,
    media: Mapping[str, Sequence[File]],
    draw: File | None,
    max_new_tokens: int,
    **sampling: Any,
) -> str:
    """`media` are the files under each of a row's keys, such as `images`."""
    listed = {key: _listed(files) for key, files in media.items()}
    asked = read_row({"messages": [{"role": "user", "content": prompt}], **listed}, Path.cwd())
    if isinstance(model, str | os.PathLike):
        model = load_model(model).to("cuda" if torch.cuda.is_available() else "cpu")
    if draw is not None:
        _check_destination(model, Path(draw))
    reply = _reply(model, asked, max_new_tokens)
    if draw is not None:
        _save(_generate_image(model, asked, reply, **sampling), Path(draw))
    return f"{reply.text} {_IMAGE}".strip() if reply.wants_to_draw and draw is None else reply.text


def _can_draw(model: Any) -> bool:
    return isinstance(model, ComposedModel) and IMAGE_GENERATOR in model.generators


def _reply(model: Any, asked: Conversation, max_new_tokens: int) -> _Reply:
    if max_new_tokens < 1:
        raise PlaitError(f"max_new_tokens is {max_new_tokens}; it must be at least 1")
    inputs = _on_device(model, asked)
    with quiet_transformers():
        ids = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    # Special tokens such as those around a box are a part of the answer.
    vocabulary, controls = model.tokenizer.get_added_vocab(), model.prepare.preprocessor.control_tokens
    skipped = {vocabulary.get(token) for token in controls}
    written = ids[0, inputs["input_ids"].shape[1] :].tolist()
    text = model.tokenizer.decode([token for token in written if token not in skipped])
    return _Reply(text.strip(), ids, _can_draw(model) and int(ids[0, -1]) in model.config.token_ids[DRAW])


def _generate_image(model: Any, asked: Conversation, reply: _Reply, **sampling: Any) -> Image.Image:
    """Generate the image that follows the reply, or if none does, an image as the whole answer."""
    ids = reply.ids
    if not reply.wants_to_draw:
        dummy = io.BytesIO()
        Image.new("RGB", (1, 1)).save(dummy, "PNG")
        turns, images = (
            (*asked.turns, Turn("assistant", (ImageSlot(),))),
            (*asked.images, dummy.getvalue()),
        )
        ids = _on_device(model, replace(asked, turns=turns, images=images))["input_ids"]
        ids = ids[:, : ids[0].tolist().index(*model.config.token_ids[DRAW]) + 1]
    return model.draw(**_on_device(model, asked) | {"input_ids": ids, "attention_mask": None}, **sampling)[0]


def _check_destination(model: Any, file: Path) -> None:
    """Refuse a bad output file before the time to generate the image is spent."""
    if not _can_draw(model):
        raise PlaitError("this model cannot draw; train one with model.generators.image")
    if Image.registered_extensions().get(file.suffix.lower()) not in Image.SAVE:
        raise PlaitError(f"cannot tell an image format from {file}; end its name with .png or .jpg")
    check_replaceable(file, "an image that plait drew", _was_drawn)


def _was_drawn(file: Path) -> bool:
    with Image.open(file) as image:
        return image.getexif().get(ExifTags.Base.Software) == _SOFTWARE


def _save(image: Image.Image, file: Path) -> None:
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _SOFTWARE
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        image.save(file, exif=exif)
    except (OSError, ValueError) as error:
        raise PlaitError(f"cannot write the image to {file} ({error}); choose another file") from error


def _listed(files: object) -> list[object]:
    """Accept one file or several. Reading the row refuses whatever is not a file."""
    return (
        list(files) if isinstance(files, Iterable) and not isinstance(files, str | bytes | dict) else [files]
    )


def _on_device(model: Any, conversation: Conversation) -> dict[str, Any]:
    inputs = model.prepare.arguments(conversation)
    return {
        name: value.to(model.device) if isinstance(value, Tensor) else value for name, value in inputs.items()
    }
