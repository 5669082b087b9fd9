"""Packed attention read plainly, as one masked softmax."""

import torch


def seen(lengths, causal, window=None, spans=()):
    """Whether each query sees each key."""
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    same = sample[:, None] == sample[None]
    mask = same.tril() if causal else same
    for start, stop in spans:
        mask[start:stop, start:stop] = True
    return mask.triu(1 - window) if window else mask


def attend(query, key, value, mask, scale):
    """The output and log-sum-exp. Tensors are (tokens, heads, width)."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = (torch.einsum("qhw,khw->hqk", query, key) * scale).masked_fill(
        ~mask.to(query.device), -torch.inf
    )
    return torch.einsum("hqk,khw->qhw", scores.softmax(2), value), scores.logsumexp(2)


def fused_inputs(tokens, heads, num_kv_heads, width, **options):
    """One product's result, and its views as the query, key and value."""
    fused = torch.randn(tokens, heads + 2 * num_kv_heads, width, **options).requires_grad_()
    return fused, fused.split([heads, num_kv_heads, num_kv_heads], 1)
