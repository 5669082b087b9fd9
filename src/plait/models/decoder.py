"""A decoder of Llama's build as the backbone. Qwen2, Qwen3 and Mistral differ only inside attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from plait.core.parts import LLAMA_STYLE, PartSize, transformer_size
from plait.kernels.attention.packed import use_packed_attention
from plait.models.inputs import Activations, TextInputs
from plait.models.interface import Part
from plait.models.weights.hub import Origin

BACKBONE_TYPES = ("llama", "qwen2", "qwen3", "mistral")
_STYLES = {
    "qwen3": replace(LLAMA_STYLE, normalizes_heads=True),
    "qwen3_vl_text": replace(LLAMA_STYLE, normalizes_heads=True),
    "gemma3_text": replace(LLAMA_STYLE, norms=4, normalizes_heads=True),
}


def _rope_types(config: Any) -> set[str | None]:
    """Some have rotary settings for each kind of layer."""
    settings = config.rope_parameters
    return {each.get("rope_type") for each in (settings, *settings.values()) if isinstance(each, dict)}


def refuse_experts(config: Any, origin: Origin) -> None:
    text = config.get_text_config()
    if any(getattr(text, key, None) for key in ("num_experts", "num_local_experts", "n_routed_experts")):
        raise origin.error(
            f"is a mixture of experts ({text.model_type}), which plait does not train: its routers' loss "
            "would depend on which samples share a microbatch. Choose a dense model of its family."
        )


def check_backbone(
    text: Any, origin: Origin, types: Sequence[str] = BACKBONE_TYPES, whole: Any = None
) -> None:
    """`whole` is the config of a model around it."""
    refuse_experts(text, origin)
    if text.model_type not in types:
        raise origin.error(f"has a {text.model_type} backbone; plait supports {', '.join(types)}")
    # It rescales every position by the longest in the call, so a sample would depend on its neighbours.
    if "longrope" in _rope_types(text):
        raise origin.error(
            "uses longrope rotary scaling, which is not exact when samples are packed; "
            "choose a model with fixed scaling"
        )
    if any(getattr(each, "quantization_config", None) for each in (whole, text)):
        raise origin.error("is quantized; choose the model that it was made from")


def llama_size(config: Any, *, tied: bool) -> PartSize:
    hidden, ffn, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or hidden // heads
    size = transformer_size(
        layers, hidden, ffn, heads, config.num_key_value_heads,
        gated=True, vocabulary=config.vocab_size, tied=tied, head_dim=head_dim,
    )  # fmt: skip
    # The last block's MLP runs in the head, on supervised tokens only.
    last_mlp, norms = 3 * hidden * ffn, (2 * layers + 1) * hidden
    return replace(
        size,
        parameters=size.parameters + norms,
        block_weights=size.block_weights - last_mlp,
        head_weights=size.head_weights + last_mlp,
        longest=config.max_position_embeddings if "dynamic" in _rope_types(config) else None,
        style=_STYLES.get(config.model_type),
    )


class LlamaBackbone(Part[TextInputs]):
    def __init__(self, decoder: Any, lm_head: Any) -> None:
        super().__init__(
            [decoder, lm_head], decoder.layers[:-1], head_modules=[decoder.layers[-1], decoder.norm, lm_head]
        )
        use_packed_attention(decoder)
        self.decoder = decoder

    @property
    def layers(self) -> Sequence[nn.Module]:
        return self.decoder.layers

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.decoder.embed_tokens(input_ids)

    def stem(self, inputs: TextInputs) -> Activations:
        hidden = self.embed(inputs.input_ids)
        if inputs.feature_positions is not None:
            hidden = hidden.index_copy(0, inputs.feature_positions, inputs.features)
        return self.resume(inputs, hidden)

    def resume(self, inputs: TextInputs, hidden: Tensor) -> Activations:
        return Activations(hidden[None], self.block_arguments(inputs, hidden[None]))

    def rotation(self, hidden: Tensor, positions: Tensor) -> Any:
        return self.decoder.rotary_emb(hidden, positions[None])

    def block_arguments(self, inputs: TextInputs, hidden: Tensor) -> list[dict[str, Any]]:
        rotation = self.rotation(hidden, inputs.position_ids)
        return [{"position_embeddings": rotation, "attention_mask": inputs.packing()}] * len(self.layers)

    def head(self, inputs: TextInputs, state: Activations) -> Tensor:
        return self.decoder.norm(self.last_block(inputs, state))

    def last_block(self, inputs: TextInputs, state: Activations) -> Tensor:
        """In the head, since after its attention only the positions read matter."""
        last, arguments = self.decoder.layers[-1], state.arguments_of(-1)
        return self.compiled(self._at_positions, last, state.hidden, inputs.output_positions, **arguments)

    def _at_positions(self, block: Any, hidden: Tensor, read: Tensor, **arguments: Any) -> Tensor:
        attended, _ = block.self_attn(block.input_layernorm(hidden), **arguments)
        return self.after_attention(
            block, *(each.squeeze(0).index_select(0, read) for each in (hidden, attended))
        )

    def after_attention(self, block: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + attended
        return hidden + block.mlp(block.post_attention_layernorm(hidden))
