"""Cross-entropy that never holds more than one chunk of logits."""

import torch
from torch import Tensor, nn

from plait.cost.memory import CHUNK_LOGITS
from plait.runtime.collectives import wait_for
from plait.runtime.layers import add_product
from plait.runtime.tensor_group import TensorGroup


@torch.no_grad()
def summed_cross_entropy(
    hidden: Tensor, head: nn.Linear, targets: Tensor, ranks: TensorGroup, *, differentiate: bool
) -> tuple[Tensor, Tensor | None]:
    """This rank's terms of the summed loss and of its gradient for `hidden`. It has a run of the `head`.

    A trainable head's gradient is added to its `grad`. Losses are sums that the optimizer divides once, so
    the gradients are final as soon as a chunk's logits exist, and the logits are neither kept nor made twice.
    """
    vocabulary, own = head.weight, ranks.share(head.out_features)
    loss = hidden.new_zeros((), dtype=torch.float32)
    gradient = torch.empty_like(hidden) if differentiate else None
    chunks = max(1, -(-len(hidden) * head.out_features // (ranks.size * CHUNK_LOGITS[hidden.device.type])))
    size = max(1, -(-len(hidden) // chunks))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        nearest = targets[chunk].clamp(own.start, own.stop - 1).unsqueeze(1)
        labels, is_own = nearest - own.start, nearest == targets[chunk].unsqueeze(1)
        scores = _log_softmax_((hidden[chunk] @ vocabulary.T).float(), ranks)
        chosen = scores.gather(1, labels)
        loss -= chosen.where(is_own, 0).sum()
        if gradient is not None:
            errors = (
                scores.exp_().scatter_(1, labels, chosen.expm1().where(is_own, chosen.exp())).to(hidden.dtype)
            )
            torch.mm(errors, vocabulary, out=gradient[chunk])
            if vocabulary.grad is not None:
                add_product(vocabulary.grad, errors.T, hidden[chunk])
    return loss, gradient


def _log_softmax_(scores: Tensor, ranks: TensorGroup) -> Tensor:
    if ranks.size == 1:
        return torch.log_softmax(scores, dim=1, out=scores)
    totals = scores.new_zeros(ranks.size, len(scores), 1)
    totals[ranks.index] = scores.logsumexp(dim=1, keepdim=True)
    wait_for(ranks.start_summing(totals))
    return scores.sub_(totals.logsumexp(dim=0))
