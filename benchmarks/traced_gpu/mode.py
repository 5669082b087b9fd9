"""A dispatch mode that enters each operator on meta tensors in a ledger."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, _get_dispatch_mode, _TorchDispatchModeKey
from torch._ops import OpOverload
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.traced_gpu import h100, operators
from benchmarks.traced_gpu.ledger import Ledger, Work
from benchmarks.traced_gpu.operators import name_of, named, tensors_in
from plait.kernels.attention import operators as attention

META = torch.device("meta")
_COPIES = (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)
_READ_NUMBER = torch.ops.aten._local_scalar_dense.default
_IN_PYTHON = {"plait": DispatchKey.CompositeExplicitAutograd, "fsdp": DispatchKey.CUDA}
"""These namespaces' operators are Python functions under these keys, and what they call is traced."""

Remake = Callable[[Sequence[Any], Mapping[str, Any]], Any]
"""Gives an operator's result for its arguments."""


class _Known(NamedTuple):
    remake: Remake
    work: Work | None


class Tracing(TorchDispatchMode):
    """Working out a result's shape takes most of the time, so it is done once for each kind of call."""

    def __init__(self, ledger: Ledger, attention: str) -> None:
        super().__init__()
        self.ledger, self.attention = ledger, attention
        self._known: dict[Hashable, _Known] = {}
        self._lengths: tuple[int, ...] = ()
        """Of the samples that are being attended to. The kernel has them only on the device."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # The compiler works out a backward pass at its first call, with this mode still on.
        if _get_dispatch_mode(_TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if any(each not in (Tensor, nn.Parameter) for each in types):
            return NotImplemented
        self.ledger.spend(h100.OPERATOR_S)
        self.ledger.operators += 1
        if operators.only_views(func):
            return func(*args, **kwargs)
        if func.namespace in _IN_PYTHON:
            if func in (attention.FORWARD, attention.BACKWARD):
                self._lengths = tuple(attention.read_layout(named(func, args, kwargs)["layout"])[0])
            with enable_reentrant_dispatch(), self:
                return func._op_dk(_IN_PYTHON[func.namespace], *args, **kwargs)
        tensors = list(tensors_in((args, *kwargs.values())))
        if kwargs.get("device") != META and not any(each.is_meta for each in tensors):
            return func(*args, **kwargs)
        if func is _READ_NUMBER:
            self.ledger.synchronize()
            return torch.zeros((), dtype=args[0].dtype).item()
        if func in _COPIES and (copied := self._across(func, args, kwargs)) is not None:
            return copied
        result, work = self._run(func, args, kwargs)
        if name_of(func) in operators.ATTENTION:
            self._attend(name_of(func), named(func, args, kwargs))
        elif work:
            self.ledger.launch(name_of(func), work)
        for tensor in tensors_in(result):
            if tensor.is_meta:
                self.ledger.hold(tensor.untyped_storage())
        return result

    def _run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        key = func, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values()))
        if known := self._known.get(key):
            return known.remake(args, kwargs), known.work
        result, remake = _first_run(func, args, kwargs)
        is_attention = name_of(func) in operators.ATTENTION
        work = None if is_attention else operators.work_of(func, named(func, args, kwargs), result)
        self._known[key] = _Known(remake, work)
        return result, work

    def _across(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        """A copy between the host and the device, which takes no kernel. None for any other."""
        into = func is torch.ops.aten.copy_.default
        source = args[into]
        if source.device == (args[0].device if into else kwargs.get("device") or source.device):
            return None
        if source.is_meta:
            self.ledger.synchronize()
            return (
                args[0].zero_()
                if into
                else torch.zeros(source.shape, dtype=kwargs.get("dtype", source.dtype))
            )
        self.ledger.spend(h100.LAUNCH_S)
        target = args[0] if into else func(*args, **kwargs)
        self.ledger.hold(target.untyped_storage())
        return target

    def _attend(self, name: str, given: Mapping[str, Any]) -> None:
        self.ledger.launch(name, operators.attention_work(self.attention, given, self._lengths))
        if extras := operators.attention_extras(self.attention, given):
            self.ledger.launch(name, extras)


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


def _first_run(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Remake]:
    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return func(*args, **kwargs)

    name = name_of(func)
    if isinstance(kwargs.get("out"), Tensor) and kwargs["out"].numel():
        return kwargs["out"], lambda _, kwargs: kwargs["out"]
    if func._schema.is_mutable and not func._schema.returns:
        return None, lambda *_: None
    result = run(args, kwargs)
    if name == "resize_":
        return result, run
    if args and result is args[0]:
        return result, lambda args, _: args[0]
    if func._schema.is_mutable:
        return result, run
    make = _maker(result)
    return result, lambda *_: make()


def _maker(result: Any) -> Callable[[], Any]:
    if isinstance(result, Tensor):
        shape, stride, dtype, device = result.shape, result.stride(), result.dtype, result.device
        return lambda: torch.empty_strided(shape, stride, dtype=dtype, device=device)
    if isinstance(result, list | tuple):
        kind, makers = type(result), list(map(_maker, result))
        return lambda: kind(make() for make in makers)
    return lambda: result
