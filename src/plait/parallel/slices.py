"""An encoder's pass in slices of half a block, which can run inside the backbone's collectives.

A stock block cannot pause. So it is run twice: once as far as its attention, and once with that result
handed back. That costs one more norm, where pausing a thread would cost a thread.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from plait.devices import describe
from plait.models.inputs import Activations


class _Paused(Exception):
    pass


class PausableAttention(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.stock, self.pausing = stock, False
        self.attended: Tensor | None = None
        self.gives_pair = True

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if self.attended is not None:
            return (self.attended, None) if self.gives_pair else self.attended
        result = self.stock(*arguments, **options)
        if self.pausing:
            self.gives_pair = isinstance(result, tuple)
            self.attended = result[0] if self.gives_pair else result
            raise _Paused
        return result


def first_half(block: nn.Module, attention: PausableAttention, hidden: Tensor, **options: Any) -> Tensor:
    attention.pausing = True
    try:
        block(hidden, **options)
    except _Paused:
        assert attention.attended is not None
        return attention.attended
    finally:
        attention.pausing, attention.attended = False, None
    raise AssertionError("the block did not run its attention")


def second_half(
    block: nn.Module, attention: PausableAttention, attended: Tensor, hidden: Tensor, **options: Any
) -> Tensor:
    attention.attended = attended
    try:
        return block(hidden, **options)
    finally:
        attention.attended = None


class SlicedPass:
    """The graph is cut after each slice, so that the backward pass can go by slices too."""

    def __init__(self, slices: Sequence[Callable[[Activations], Activations]], state: Activations) -> None:
        self.slices, self.state = deque(slices), state
        self.cuts: list[list[tuple[Tensor, Tensor]]] = []
        """The outputs of each slice but the last, with the leaves that replace them in the next slice."""

    def forward_slice(self) -> None:
        before, state = self.state, self.slices.popleft()(self.state)
        if self.slices:
            cuts: list[tuple[Tensor, Tensor]] = []

            def cut(output: Tensor) -> Tensor:
                if output is before.hidden or output is before.attended or not output.requires_grad:
                    return output
                cuts.append((output, leaf := output.detach().requires_grad_()))
                return leaf

            attended = None if state.attended is None else cut(state.attended)
            state = replace(state, hidden=cut(state.hidden), attended=attended)
            self.cuts.append(cuts)
        self.state = state

    def backward_slice(self) -> None:
        if used := [(output, leaf.grad) for output, leaf in self.cuts.pop() if leaf.grad is not None]:
            torch.autograd.backward([output for output, _ in used], [gradient for _, gradient in used])


class Gaps:
    """Counts a backbone pass's collectives, and runs what is listed for each before its wait."""

    def __init__(self, device: torch.device, recomputes: bool) -> None:
        self.device, self.recomputes = device, recomputes
        self.listed: deque[tuple[int, Callable[[], None]]] = deque()
        self.number = 0
        self.dispatch_keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )

    def fill(self) -> None:
        if self.listed and self.listed[0][0] <= self.number:
            with self._apart():
                while self.listed and self.listed[0][0] <= self.number:
                    self.listed.popleft()[1]()
        self.number += 1

    def close(self) -> None:
        """A pass may have had fewer gaps than were listed, as under symmetric memory."""
        while self.listed:
            self.listed.popleft()[1]()
        self.number = 0

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """From the backbone's dropout, and from its recomputation, which would take slices for its own."""
        generator = describe(self.device).generator
        with ExitStack() as stack:
            stack.callback(generator.set_state, generator.get_state())
            # A gap lies inside an operator, where autograd is switched off.
            stack.enter_context(torch._C._ForceDispatchKeyGuard(*self.dispatch_keys))
            if self.recomputes:
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
                )
            yield
