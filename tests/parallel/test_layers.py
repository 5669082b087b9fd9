"""The pieces that stand in for autograd's own, against autograd."""

import copy

import pytest
import torch
from torch import nn
from transformers.activations import ACT2FN

from plait.executor import loss
from plait.kernels.gelu import use_sigmoid_gelu
from plait.parallel import zero1
from plait.parallel.accumulating_layers import MatrixGradients, accumulate_in_place
from plait.parallel.tensor.group import TensorParallelGroup


def flat(parameters, dtype, rank, ranks):
    def read(parameter, view):
        view.copy_(parameter.detach())

    return zero1.FlatParameters(dict.fromkeys(parameters, 0), read, dtype, torch.device("cpu"), rank, ranks)


def test_swapped_layers_accumulate_the_stock_gradients():
    torch.manual_seed(0)
    stock = nn.Sequential(
        nn.Embedding(9, 6, padding_idx=2), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3, bias=False)
    )
    swapped = copy.deepcopy(stock)
    accumulate_in_place(swapped, MatrixGradients())
    flat(list(swapped.parameters()), torch.float32, rank=0, ranks=1)
    for ids in ([[1, 2, 2, 4]], [[4, 4], [0, 2]]):
        for model in (stock, swapped):
            model(torch.tensor(ids)).square().sum().backward()
    assert type(swapped[0]) is not nn.Embedding and type(swapped[1]) is not nn.Linear
    for name, parameter in stock.named_parameters():
        torch.testing.assert_close(swapped.get_parameter(name).grad, parameter.grad)


def test_the_sigmoid_form_of_gelu_equals_the_tanh_form():
    stock = ACT2FN["gelu_pytorch_tanh"]
    swapped = nn.Sequential(stock)
    use_sigmoid_gelu(swapped)
    assert swapped[0] is not stock
    inputs = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e6, 1e6])]).requires_grad_()
    ours, theirs = (
        (y, *torch.autograd.grad(y, inputs, torch.full_like(y, 2))) for y in (swapped(inputs), stock(inputs))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("tokens", "scale"), [(0, 1), (1, 1), (23, 1), (23, 300)])
def test_chunked_loss_equals_cross_entropy(monkeypatch, tokens, scale, weighted):
    """At the larger scale most labels' probabilities underflow."""
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 250)
    torch.manual_seed(0)
    hidden, head = torch.randn(tokens, 8, requires_grad=True), nn.Linear(8, 50, bias=False)
    vocabulary = head.weight
    vocabulary.data *= scale
    targets = torch.randint(50, (tokens,))
    weights = 2 * torch.rand(tokens) if weighted else None
    losses = nn.functional.cross_entropy(hidden @ vocabulary.T, targets, reduction="none")
    expected = losses @ weights if weighted else losses.sum()
    gradients = torch.autograd.grad(expected, [hidden, vocabulary])
    vocabulary.grad = torch.ones_like(vocabulary)
    total, gradient = loss.summed_cross_entropy(
        hidden, head, targets, TensorParallelGroup(), differentiate=True, weights=weights
    )
    torch.testing.assert_close(
        (total, gradient, vocabulary.grad - 1), (expected, *gradients), rtol=1e-5, atol=1e-5 * scale
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_ranks_masters_cover_the_weights_once(monkeypatch, dtype):
    monkeypatch.setitem(zero1._BUCKET_NUMBERS, "cpu", 500)
    values = [torch.randn(40, 33), torch.randn(7, 100)]
    flats = [flat([nn.Parameter(v.clone()) for v in values], dtype, rank, 3) for rank in range(3)]
    assert len(flats[0].buckets) == 3
    whole = torch.cat([each.buckets[index].master for index in range(3) for each in flats])
    torch.testing.assert_close(flats[0].views(whole), values, rtol=0, atol=0)
    assert all(p.dtype == dtype and p.grad.dtype == torch.float32 for p in flats[0].parameters)
