"""A random Llama backbone, for tests that run its blocks one by one."""

import torch
import transformers

from plait.kernels.attention.packed import Packing
from plait.models.decoder import LlamaBackbone

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}


def backbone(device="cpu", dtype=torch.float32, **sizes):
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=4, attention_bias=True, **SIZES | sizes)
    model = transformers.LlamaForCausalLM(config).to(device, dtype)
    return LlamaBackbone(model.model, model.lm_head)


def stem_of(part, lengths, device="cpu"):
    positions = torch.arange(sum(lengths), device=device)
    packing = Packing.of(lengths, positions.device, causal=True)
    return part.stem({"input_ids": positions % 8, "positions": positions, "packing": packing, "read": None})
