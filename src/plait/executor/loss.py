"""Cross-entropy that never holds more than one chunk of logits."""

from functools import partial

import torch
from torch import Tensor, nn

from plait.core.arithmetic import ceil_div
from plait.cost.memory import CHUNK_LOGITS
from plait.devices import describe
from plait.models.lora.new_tokens import HeadWithNewRows
from plait.parallel.accumulating_layers import add_matmul
from plait.parallel.compiled_blocks import CompiledBlocks
from plait.parallel.tensor.group import TensorParallelGroup
from plait.parallel.tensor.operators import all_reduce


@torch.no_grad()
def summed_cross_entropy(
    hidden: Tensor,
    head: nn.Linear | HeadWithNewRows,
    targets: Tensor,
    ranks: TensorParallelGroup,
    *,
    differentiate: bool,
    weights: Tensor | None = None,
    compiled: CompiledBlocks | None = None,
) -> tuple[Tensor, Tensor | None]:
    """This rank's terms of the summed loss and of its gradient for `hidden`. It has a run of the `head`.

    A trainable head's gradient is added to its `grad`. Losses are sums that the optimizer divides once, so
    the gradients are final as soon as a chunk's logits exist, and the logits are neither kept nor made twice.
    `weights` multiply the targets' losses. They scale hidden states, which are far narrower than logits.
    """
    vocabulary, own = head.weight, ranks.share(head.out_features)
    learning, ids = vocabulary.grad, slice(None)
    if isinstance(head, HeadWithNewRows):
        ids, rows = head.refresh(own)
        new = head.new_rows.weight.grad
        learning = None if new is None or rows.start == rows.stop else new[rows]
    softmax = partial(compiled, _softmax_) if compiled else _softmax_
    loss = hidden.new_zeros((), dtype=torch.float32)
    gradient = torch.empty_like(hidden) if differentiate else None
    most = ranks.size * CHUNK_LOGITS[describe(hidden.device).kind]
    chunks = max(1, ceil_div(len(hidden) * head.out_features, most))
    size = max(1, ceil_div(len(hidden), chunks))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        nearest = targets[chunk].clamp(own.start, own.stop - 1).unsqueeze(1)
        labels, is_own = nearest - own.start, nearest == targets[chunk].unsqueeze(1)
        errors, chosen = softmax(hidden[chunk] @ vocabulary.T, labels, ranks if ranks.size > 1 else None)
        scale = None if weights is None else weights[chunk].unsqueeze(1)
        loss -= _scaled(chosen.where(is_own, 0), scale).sum()
        if gradient is not None:
            errors.scatter_(1, labels, chosen.expm1().where(is_own, chosen.exp()).to(errors.dtype))
            torch.mm(errors, vocabulary, out=gradient[chunk])
            if learning is not None:
                add_matmul(learning, errors[:, ids].T, _scaled(hidden[chunk], scale))
    if gradient is not None and weights is not None:
        gradient.mul_(weights.unsqueeze(1))
    return loss, gradient


def _scaled(rows: Tensor, scale: Tensor | None) -> Tensor:
    return rows if scale is None else (rows * scale).to(rows.dtype)


def _softmax_(logits: Tensor, labels: Tensor, ranks: TensorParallelGroup | None) -> tuple[Tensor, Tensor]:
    """Returns the vocab-parallel softmax, and in fp32 the log-probabilities of the `labels`."""
    scores = logits.float()
    top, chosen = scores.amax(dim=1, keepdim=True), scores.gather(1, labels)
    # The CPU compiler of PyTorch 2.11 fails on a softmax that overwrites its input.
    scores = scores.softmax(dim=1) if torch.compiler.is_compiling() else torch.softmax(scores, 1, out=scores)
    # The label's probability may underflow, and the largest cannot. That saves a second pass of exponentials.
    below_top = scores.amax(dim=1, keepdim=True).log()
    chosen = chosen - top + below_top
    if ranks is not None:
        totals = scores.new_zeros(ranks.size, scores.shape[0], 1)
        totals[ranks.index] = top - below_top
        share = all_reduce(totals, ranks).log_softmax(dim=0)[ranks.index]
        scores.mul_(share.exp())
        chosen += share
    return scores.to(logits.dtype), chosen
