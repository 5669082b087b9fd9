"""Where a block's attention and MLP begin and end, which is where tensor parallelism cuts."""

from dataclasses import dataclass

from torch import nn

from plait.models.lora.linear import AdaptedLinear

# By the last word of a Linear's name, in all the supported architectures.
FUSED = "qkv"
_QUERIES = ("q_proj", "query", FUSED)
_KEYS_AND_VALUES = ("k_proj", "v_proj", "key", "value")
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "dense", "proj", "projection_layer")
_MLP_INPUTS = ("gate_proj", "up_proj", "fc1", "linear_fc1", "intermediate_dense")
_MLP_OUTPUTS = ("down_proj", "fc2", "linear_fc2", "output_dense")
INPUT_PROJECTIONS = (*_QUERIES, *_KEYS_AND_VALUES, *_MLP_INPUTS)
# Some attention modules reshape by these, rather than by their tensors.
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "all_head_size", "embed_dim")


@dataclass(frozen=True)
class Sublayer:
    """Linears that all widen the same input, and one that narrows the result. By their names in the block."""

    entry: str
    """The module that is handed that input."""
    column_parallel: tuple[str, ...]
    row_parallel: str
    kv_projections: tuple[str, ...] = ()


def find_sublayers(block: nn.Module) -> list[Sublayer]:
    """Its attention, and its MLP if that is of a known kind. All else in a block acts on each token alone."""
    linears = [name for name, module in block.named_modules() if type(module) in (nn.Linear, AdaptedLinear)]

    def named(words: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in linears if name.rpartition(".")[2] in words)

    (queries,), keys, (output,) = named(_QUERIES), named(_KEYS_AND_VALUES), named(_ATTENTION_OUTPUTS)
    found = [Sublayer(queries.rpartition(".")[0], (queries, *keys), output, keys)]
    if inputs := named(_MLP_INPUTS):
        (output,) = named(_MLP_OUTPUTS)
        # Whisper's MLP has no module of its own.
        found.append(Sublayer(inputs[0].rpartition(".")[0] or inputs[0], inputs, output))
    return found


def divide_heads(attention: nn.Module, ways: int) -> None:
    for name in _HEAD_COUNTS:
        if hasattr(attention, name):
            setattr(attention, name, getattr(attention, name) // ways)
