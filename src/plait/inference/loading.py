"""A trained model, with what turns a row into its inputs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from plait.core.errors import PlaitError, RowError
from plait.core.parts import GENERATORS
from plait.core.sample.conversation import Conversation
from plait.data.files.rows import kind_of
from plait.data.formats import registry
from plait.data.formats.context import Context
from plait.data.media.opening import MEDIA_ROOT_ADVICE
from plait.data.samples import lay_out, payloads
from plait.models.interface import ModelSource
from plait.models.reference import stock_arguments
from plait.models.registry import open_model
from plait.models.weights.generation_config import with_ends
from plait.recipe import ModelSettings, VideoSettings
from plait.recipe.entries import from_python
from plait.recipe.parsing import parse

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}
_USUAL_VIDEO = VideoSettings()


def load_model(folder: str | os.PathLike[str], dtype: str | torch.dtype = "float32") -> Any:
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise PlaitError(f"dtype is {dtype}; it must be one of {', '.join(_DTYPES)}")
    path = Path(folder).expanduser()
    if (path / "model").is_dir() and not (path / "config.json").exists():
        path /= "model"
    source = open_model(ModelSettings(str(path)), key="the model")
    model = source.lazy_model(dtype=_DTYPES[name]).filled().eval()
    model.prepare, model.tokenizer = Preparer(source), source.tokenizer
    if config := getattr(model, "generation_config", None):
        config.eos_token_id = with_ends(config.eos_token_id, model.prepare.preprocessor.end_ids)
    return model


class Preparer:
    """Preprocesses rows with the same code as training."""

    def __init__(self, source: ModelSource) -> None:
        self.source, self.preprocessor = source, source.preprocessor()

    def __call__(
        self,
        row: Mapping[str, Any],
        media_root: str | os.PathLike[str] = ".",
        *,
        video: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Turn a row of training data into the model's arguments, as a batch of one.

        A row that ends with an answer gets `labels`. Any other is a prompt for `generate`.
        `video` has keys of a recipe's `data.video`.
        """
        settings = parse(from_python(video or {}, "video"), VideoSettings)
        return self.arguments(read_row(row, Path(media_root)), settings)

    def arguments(self, conversation: Conversation, video: VideoSettings = _USUAL_VIDEO) -> dict[str, Any]:
        as_prompt = conversation.turns[-1].role not in ("assistant", "document")
        try:
            sample = lay_out(conversation, self.preprocessor, as_prompt=as_prompt, video=video)
            # A prompt's earlier generated images are only context, so they need no targets.
            phases = [phase for phase in sample.items if not (as_prompt and phase in GENERATORS)]
            decoded = {
                phase: payloads(
                    conversation, self.preprocessor, [(phase, item) for item in sample.items[phase]]
                )
                for phase in phases
            }
        except RowError as error:
            # There is no recipe here to set it in.
            raise PlaitError(str(error).removesuffix(MEDIA_ROOT_ADVICE)) from error
        labels = {} if as_prompt else {"labels": torch.from_numpy(sample.labels)[None]}
        return stock_arguments(self.source, sample, decoded) | labels


def read_row(row: Mapping[str, Any], media_root: Path) -> Conversation:
    if not isinstance(row, Mapping):
        raise PlaitError(f"the row is {kind_of(row)}; give one row at a time, as a mapping with 'messages'")
    try:
        return registry.read_row(row, Context(media_root))
    except RowError as error:
        raise PlaitError(str(error)) from error
