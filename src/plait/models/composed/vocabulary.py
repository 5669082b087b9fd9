"""The tokens that a composed model adds to its backbone's, and their first embeddings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import AddedToken
from torch import Tensor

from plait.core.parts import AUDIO, IMAGE_GENERATOR, VISION
from plait.models.chat.template import one_template
from plait.models.composed.projector import seeded
from plait.models.encoders import Spec
from plait.models.weights.hub import Origin
from plait.models.weights.lazy_model import LazyModel, dummy_tensor
from plait.models.weights.tensor_files import Region, Stored, in_strips

DRAW, END = "draw", "end"
IMAGE_TOKEN = "<|image|>"
PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_BLENDED_ROWS = 16


def load_tokenizer(origin: Origin, template: str | None) -> Any:
    with origin.reading("tokenizer"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            origin.name, revision=origin.revision, trust_remote_code=False
        )
    # Without its files, transformers makes a tokenizer that knows its special tokens and nothing else.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise origin.error("has no tokenizer.json; save its tokenizer beside it")
    tokenizer.chat_template = template or one_template(tokenizer.chat_template) or PLAIN_TEMPLATE
    return tokenizer


def add_tokens(tokenizer: Any, pieces: Mapping[str, Spec]) -> dict[str, list[int]]:
    """The ids of the tokens that these pieces need. Those that the tokenizer has already are kept."""
    spellings = {VISION: [IMAGE_TOKEN], AUDIO: ["<|audio|>"]}
    needed = {phase: tokens for phase, tokens in spellings.items() if phase in pieces}
    if generator := pieces.get(IMAGE_GENERATOR):
        queries = [f"<|query_{number}|>" for number in range(generator["settings"]["queries"])]
        needed |= {DRAW: ["<|draw|>"], IMAGE_GENERATOR: queries}
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    for tokens in needed.values():
        added = [AddedToken(token, special=True, normalized=False) for token in tokens]
        tokenizer.add_tokens(added, special_tokens=True)
    return {role: tokenizer.convert_tokens_to_ids(tokens) for role, tokens in needed.items()}


def embed_new_tokens(backbone: LazyModel, vocabulary: int, new: range, seed: int) -> None:
    """Grow the embedding and the head to `vocabulary` rows, with first values for the `new` ids."""
    module = backbone.module
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    for weight in {embedding.weight, head.weight}:
        shape = vocabulary, weight.shape[1]
        backbone.stored[weight] = _WithNewRows(backbone.stored[weight], shape, new, seed)
        weight.data = dummy_tensor(shape, weight.dtype)
    embedding.num_embeddings = head.out_features = module.vocab_size = module.config.vocab_size = vocabulary


@dataclass(frozen=True, eq=False)
class _WithNewRows:
    """New rows have the mean and covariance of those before them, which stay as they are.

    Queries must differ from each other even in a frozen backbone. Spare rows, as Qwen has, are all alike.
    """

    old: Stored
    shape: tuple[int, int]
    new: range
    seed: int

    def __getitem__(self, region: Region, /) -> Tensor:
        wanted, columns = range(region[0].start, region[0].stop), region[1]
        rows = torch.empty(len(wanted), self.shape[1])
        if old := range(wanted.start, min(wanted.stop, self.old.shape[0])):
            rows[: len(old)] = self._read(old.start, old.stop)
        for token in filter(wanted.__contains__, self.new):
            chosen = seeded(self.seed, f"token {token}").integers(self.new.start, size=_BLENDED_ROWS).tolist()
            blended = np.concatenate([self._read(row, row + 1).numpy() for row in chosen]) - self._mean
            rows[token - wanted.start] = torch.from_numpy(
                self._mean + blended.sum(axis=0) / math.sqrt(_BLENDED_ROWS)
            )
        return rows[:, columns]

    @cached_property
    def _mean(self) -> NDArray[np.float64]:
        # In NumPy, whose sums do not depend on a rank's number of threads.
        strips = in_strips((slice(0, self.new.start), slice(0, self.shape[1])))
        sums = [self.old[strip].float().numpy().sum(axis=0, dtype=np.float64) for strip in strips]
        return np.sum(sums, axis=0) / self.new.start

    def _read(self, start: int, stop: int) -> Tensor:
        return self.old[slice(start, stop), slice(0, self.shape[1])].float()
