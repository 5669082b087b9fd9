"""How much longer a pass takes for the collectives inside it."""

from dataclasses import dataclass

# Of a block's matrices, the share that ends its attention and its MLP.
_NARROWING_SHARE = 1 / 3


def exposed(moving: float, computing: float, chunks: int) -> float:
    """How much longer than the computing both take, when one chunk moves while another is computed on."""
    return max(moving, computing) + min(moving, computing) / chunks - computing


@dataclass(frozen=True)
class TensorStalls:
    """In each direction a block gathers its rows twice and scatters them twice. A sum is one of each."""

    gathers: float
    """The seconds of a pass's gathers, and so of its scatters."""
    products: float
    """The seconds of the products that can run beside them."""
    chunks: int
    sequence_parallel: bool

    @property
    def forward(self) -> float:
        narrowing = self.products * _NARROWING_SHARE
        if not self.sequence_parallel:
            return exposed(2 * self.gathers, narrowing, self.chunks)
        return sum(
            exposed(self.gathers, each, self.chunks) for each in (narrowing, self.products - narrowing)
        )

    def backward(self, *, with_weights: bool, recomputes: bool) -> float:
        own, narrowing = self.forward, self.products * _NARROWING_SHARE
        if self.sequence_parallel and with_weights:
            # Inputs are gathered again beside one product, and their gradients scattered beside the other.
            beyond = max(0.0, self.gathers - (self.products - narrowing))
            own = exposed(self.gathers, narrowing, self.chunks) + 2 * beyond
        return own + self.forward * recomputes
