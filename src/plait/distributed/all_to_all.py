"""An autograd-aware all-to-all of picklable objects, whose tensors travel as tensors."""

import io
import pickle
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from plait.distributed.world import gather_over


class _Kind(NamedTuple):
    """Tensors of one kind travel in one buffer."""

    dtype: str
    requires_grad: bool


_PICKLES = _Kind("pickles", False)


class _Packer(pickle.Pickler):
    """Pickles an object without its tensors, and collects those by kind."""

    def __init__(self, value: object) -> None:
        super().__init__(file := io.BytesIO())
        self.tensors: dict[_Kind, list[Tensor]] = defaultdict(list)
        self.dump(value)
        self.tensors[_PICKLES] = [torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)]

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return None
        kind = _Kind(str(value.dtype).removeprefix("torch."), value.requires_grad and torch.is_grad_enabled())
        offset = sum(map(len, self.tensors[kind]))
        self.tensors[kind].append(value.reshape(-1))
        return tuple(kind), offset, tuple(value.shape), value.device.type


class _Unpacker(pickle.Unpickler):
    def __init__(self, buffers: Mapping[_Kind, Tensor]) -> None:
        super().__init__(io.BytesIO(buffers[_PICKLES].cpu().numpy().tobytes()))
        self.buffers = buffers

    def persistent_load(self, place: Any) -> Tensor:
        kind, offset, shape, device = place
        elements = self.buffers[_Kind(*kind)][offset : offset + torch.Size(shape).numel()]
        # Without the copy, changing one tensor in place would invalidate the others' graphs.
        return elements.view(shape).to(device, copy=True)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, sent: Tensor, sends: list[int], receives: list[int], group: Any) -> Tensor:
        context.backward_arguments = receives, sends, group
        received, width = sent.new_empty(sum(receives)), sent.element_size()
        # Sent as bytes, since no backend supports every dtype.
        coming, going = ([width * count for count in counts] for counts in (receives, sends))
        dist.all_to_all_single(
            received.view(torch.uint8), sent.contiguous().view(torch.uint8), coming, going, group
        )
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *context.backward_arguments), None, None, None


def all_to_all_objects(
    payloads: Mapping[int, Any], group: dist.ProcessGroup
) -> tuple[dict[int, Any], list[Tensor]]:
    """Sends a payload to each target rank, and returns one from each source rank. Every rank must call this.

    Also returns the buffers that gradients flow back through. Every rank's loss must depend on all of them.
    """
    on_gpus = "nccl" in dist.get_backend(group) and torch.cuda.is_available()
    device, ranks = torch.device("cuda" if on_gpus else "cpu"), range(group.size())
    packed = {target: _Packer(payloads[target]).tensors for target in sorted(payloads)}
    own = Counter({(at, kind): sum(map(len, each)) for at in packed for kind, each in packed[at].items()})
    counts = gather_over(own, group)
    arrived: list[dict[_Kind, Tensor]] = [{} for _ in ranks]
    differentiable = []
    for kind in sorted({kind for each in counts for _, kind in each}):
        dtype = torch.uint8 if kind == _PICKLES else getattr(torch, kind.dtype)
        nothing = torch.empty(0, dtype=dtype, device=device, requires_grad=kind.requires_grad)
        sent = torch.cat(
            [nothing, *(each.to(device) for tensors in packed.values() for each in tensors[kind])]
        )
        sends, receives = [own[rank, kind] for rank in ranks], [each[group.rank(), kind] for each in counts]
        received = _AllToAll.apply(sent, sends, receives, group)
        if kind.requires_grad:
            differentiable.append(received)
        for buffers, part in zip(arrived, received.split(receives), strict=True):
            buffers[kind] = part
    sources = (rank for rank in ranks if counts[rank][group.rank(), _PICKLES])
    return {source: _Unpacker(arrived[source]).load() for source in sources}, differentiable
