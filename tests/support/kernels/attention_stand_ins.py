"""A GPU's attention operators on the CPU: plain readings of their contracts, behind their real schemas."""

import os
from contextlib import contextmanager
from unittest import mock

import torch

from plait.devices import DESCRIPTIONS, Description
from plait.kernels.attention import base, table
from plait.kernels.attention.per_sample import CpuFlash
from tests.support.kernels.attention import seen


class Hopper(Description):
    is_gpu, name, capability = True, "a stand-in", (9, 0)


def _scores(query, key, hidden, scale):
    """Tensors are (heads, tokens, width)."""
    key = key.float().repeat_interleave(len(query) // len(key), 0)
    return (query.float() @ key.mT * scale) + hidden


def _attend(query, key, value, hidden, scale, kept=1.0):
    scores = _scores(query, key, hidden, scale)
    value = value.float().repeat_interleave(len(query) // len(value), 0)
    return (scores.softmax(2) * kept @ value).to(query.dtype), scores.logsumexp(2)


def _differentiate(gradient, query, key, value, output, lse, hidden, scale, kept=1.0):
    """From the given output and log-sum-exp, as the kernels do."""
    assert lse.dtype == torch.float32
    weights, group = (_scores(query, key, hidden, scale) - lse[..., None]).exp(), len(query) // len(key)
    gradient, keys, values = (
        gradient.float(),
        *(each.float().repeat_interleave(group, 0) for each in (key, value)),
    )
    slopes = weights * (gradient @ values.mT * kept - (gradient * output).sum(2, keepdim=True)) * scale
    shared = slopes.mT @ query.float(), (weights * kept).mT @ gradient
    found = slopes @ keys, *(each.unflatten(0, (-1, group)).sum(1) for each in shared)
    return tuple(each.to(query.dtype) for each in found)


def _hidden(mask):
    return torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)


def _packed_mask(tensors, starts, key_starts, longest, longest_key, causal, left, right):
    assert starts.dtype == torch.int32 and starts.equal(key_starts) and starts[-1] == len(tensors[0])
    assert longest == longest_key == starts.diff().max() and all(each.stride(2) == 1 for each in tensors)
    left, right = (len(tensors[0]) if reach == -1 else reach for reach in (left, 0 if causal else right))
    return _hidden(seen(starts.diff().tolist(), causal=False).tril(right).triu(-left))


def _swapped(tensors):
    return tuple(each.transpose(0, 1) for each in tensors)


def _kept(query, dropout, state):
    generator = torch.Generator().manual_seed(int(state[0])) if dropout else None
    shape = query.shape[1], len(query), len(query)
    return (torch.rand(shape, generator=generator) >= dropout) / (1 - dropout) if dropout else 1.0


def _fa2_forward(*given, scale, window_size_left, window_size_right):
    tensors, (*bounds, dropout, causal, _) = given[:3], given[3:]
    hidden = _packed_mask(tensors, *bounds, causal, window_size_left, window_size_right)
    state = torch.randint(2**31, (2,)) if dropout else torch.empty(2)
    output, lse = _attend(*_swapped(tensors), hidden, scale, _kept(given[0], dropout, state))
    return output.transpose(0, 1), lse, state, state.new_empty(()), state.new_empty(0)


def _fa2_backward(*given, scale, window_size_left, window_size_right):
    tensors, (lse, *bounds, dropout, causal, state, _) = given[:5], given[5:]
    assert lse.is_contiguous()
    hidden = _packed_mask(tensors, *bounds, causal, window_size_left, window_size_right)
    return _swapped(_differentiate(*_swapped(tensors), lse, hidden, scale, _kept(given[0], dropout, state)))


_FA3_BOUNDS = (
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, int? max_seqlen_q=None, int? max_seqlen_k=None"
)
_FA3_OPTIONS = (
    f"*, {_FA3_BOUNDS}, bool is_causal=False, int window_size_left=-1, int window_size_right=-1, "
    "float? softmax_scale=None"
)


def _fa3_mask(tensors, options):
    bounds = (options[f"{name}_{side}"] for name in ("cu_seqlens", "max_seqlen") for side in "qk")
    reach = (options.get(f"window_size_{side}", -1) for side in ("left", "right"))
    return _packed_mask(tensors, *bounds, options.get("is_causal", False), *reach), options["softmax_scale"]


def _fa3_forward(*tensors, **options):
    output, lse = _attend(*_swapped(tensors), *_fa3_mask(tensors, options))
    return output.transpose(0, 1), lse, torch.empty(0), torch.empty(0)


def _fa3_backward(*given, **options):
    tensors, lse, results = given[:5], given[5], given[6:]
    found = _differentiate(*_swapped(tensors), lse, *_fa3_mask(tensors, options))
    for result, each in zip(results, _swapped(found), strict=True):
        result.copy_(each)


def _dense_mask(query, bias, causal):
    return _hidden(seen([query.shape[2]], causal)) + (0 if bias is None else bias[0])


def _dense(name, plans, *tensors):
    assert all(len(each) == 1 and each.stride(3) == 1 for each in tensors)
    plans.add((name, *((each.shape, each.stride()) for each in tensors)))
    return [each[0] for each in tensors]


def _dense_operators(plans):
    def cudnn(query, key, value, bias, _, dropout=0.0, causal=False, *, scale):
        output, lse = _attend(
            *_dense("forward", plans, query, key, value), _dense_mask(query, bias, causal), scale
        )
        return output[None], lse[None, ..., None], None, None, 0, 0, None, None, None

    def cudnn_backward(*given, scale):
        tensors, (lse, _, _, bias, _, _, longest, longest_key, _, causal) = given[:5], given[5:]
        assert lse.is_contiguous() and lse.shape[2:] == (longest, 1) and longest == longest_key
        hidden = _dense_mask(given[0], bias, causal)
        found = _differentiate(*_dense("backward", plans, *tensors), lse[0, ..., 0], hidden, scale)
        return tuple(each[None] for each in found)

    def efficient(query, key, value, bias, _, dropout=0.0, causal=False, *, scale):
        assert query.shape == key.shape and (bias is None or bias.stride(2) % 16 == 0)
        output, lse = _attend(query[0], key[0], value[0], _dense_mask(query, bias, causal), scale)
        return output[None], torch.nn.functional.pad(lse[None], (0, -lse.shape[1] % 32)), None, None

    def efficient_backward(gradient, query, key, value, bias, output, lse, *rest, scale):
        length, causal = query.shape[2], rest[4:] == (True,)
        assert lse.is_contiguous() and lse.shape[2] == length + -length % 32
        tensors = (each[0] for each in (gradient, query, key, value, output, lse[..., :length]))
        return *(
            each[None] for each in _differentiate(*tensors, _dense_mask(query, bias, causal), scale)
        ), None

    return {
        "_scaled_dot_product_cudnn_attention": cudnn,
        "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
        "_scaled_dot_product_efficient_attention": efficient,
        "_scaled_dot_product_efficient_attention_backward": efficient_backward,
    }


@contextmanager
def gpu_operators():
    """Gives the plans that cuDNN would have built."""
    plans = set()
    flash = {"_flash_attention_forward": _fa2_forward, "_flash_attention_backward": _fa2_backward}
    with (
        torch.library._scoped_library("aten", "IMPL") as aten,
        torch.library._scoped_library("flash_attn_3", "FRAGMENT") as fa3,
    ):
        for name, operator in (flash | _dense_operators(plans)).items():
            aten.impl(name, operator, "CPU")
        fa3.define(
            f"fwd(Tensor q, Tensor k, Tensor v, {_FA3_OPTIONS}, int num_splits=0) "
            "-> (Tensor, Tensor, Tensor, Tensor)"
        )
        fa3.define(
            "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, "
            f"Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, {_FA3_OPTIONS}, bool deterministic=False) -> ()"
        )
        fa3.impl("fwd", _fa3_forward, "CPU")
        fa3.impl("bwd", _fa3_backward, "CPU")
        yield plans


@contextmanager
def on_hopper():
    try:
        with mock.patch.dict(DESCRIPTIONS, cpu=Hopper), mock.patch.dict(table.CHOSEN):
            yield
    finally:
        table._built_in.cache_clear()
        base.import_fault.cache_clear()


class StandIn(CpuFlash):
    """A kernel with a given name and flaw."""

    def __init__(self, name, flaw=None, refuses=None):
        self.name, self.flaw, self.refuses = name, flaw, refuses

    def refusal(self, kind, device):
        if self.refuses == "causal":
            return "is for encoders" if kind.causal else None
        return self.refuses

    def forward(self, query, key, value, call):
        if self.flaw == "raises":
            raise RuntimeError("no kernel image is available\nfor this device")
        if self.flaw == "crashes" and call.causal:
            os._exit(139)
        if self.flaw == "window":
            call = call._replace(window=call.window and call.window + 1)
        if self.flaw == "scale":
            call = call._replace(scale=query.shape[2] ** -0.5)
        output, lse = super().forward(query, key, value, call)
        return output, lse * 1.44 if self.flaw == "base two" else lse

    def backward(self, *arguments):
        found = super().backward(*arguments)
        if self.flaw in ("one token", "nan"):
            found[1][-1] = 0 if self.flaw == "one token" else torch.nan
        return found
