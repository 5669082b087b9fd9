"""A random Llama backbone, for tests that run its blocks one by one."""

from itertools import accumulate

import torch
import transformers

from plait.models.decoder import LlamaBackbone
from plait.models.inputs import ItemInputs, TextInputs

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}


def backbone(device="cpu", dtype=torch.float32, **sizes):
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=4, attention_bias=True, **SIZES | sizes)
    model = transformers.LlamaForCausalLM(config).to(device, dtype)
    return LlamaBackbone(model.model, model.lm_head)


def text_inputs(input_ids, positions, lengths):
    """The hidden states of all positions are returned."""
    return TextInputs(
        lengths=lengths,
        input_ids=input_ids,
        position_ids=positions,
        cu_seqlens=torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=input_ids.device),
        output_positions=torch.arange(len(input_ids), device=input_ids.device),
        targets=input_ids[:0],
    )


def item_inputs(items, sizes=()):
    """`sizes` has each item's tokens in the encoder and in the backbone, where the part needs them."""
    lengths, backbone_tokens = [tokens for tokens, _ in sizes], [tokens for _, tokens in sizes]
    return ItemInputs(items=items, lengths=lengths, backbone_tokens=backbone_tokens, notes=[()] * len(items))


def stem_of(part, lengths, device="cpu"):
    positions = torch.arange(sum(lengths), device=device)
    return part.stem(text_inputs(positions % 8, positions, lengths))
