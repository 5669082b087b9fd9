"""Kernel and launch times on an H100 SXM and its host. docs/design/traced-gpu.md gives each source."""

from collections.abc import Sequence
from functools import cache

import numpy as np

NAME, CAPABILITY, MULTIPROCESSORS = "NVIDIA H100 80GB HBM3 (traced)", (9, 0), 132
FREE_BYTES = 84_400_000_000
BANDWIDTH = 3.0e12
KERNEL_S = 2.1e-6
"""What an empty kernel takes on a stream."""
QUEUE_DEPTH = 1000
"""The launches that the host may be ahead of the device."""
NVLINK_BANDWIDTH, NVLINK_HOP_S = 370e9, 5e-6

OPERATOR_S = 5.1e-6
"""The host's, for each operator that PyTorch dispatches, with the Python and the autograd around it."""
LAUNCH_S, TRITON_LAUNCH_S = 3.3e-6, 9.1e-6
"""The host's, for each of ATen's kernels and of Inductor's."""
GRAPH_S = 145e-6
"""The host's, for each call of a compiled graph: its guards and its wrappers."""

_MEASURED_SIDE, _MEASURED_RATE = 8192, 798e12
_TILES = ((128, 256), (256, 128), (128, 192), (192, 128), (128, 128))

_LENGTHS = np.log2([512, 1024, 2048, 4096, 8192, 16384])
# TFLOP/s at those lengths, for heads 64 and 128 wide.
_ATTENTION_RATES = {
    "fa2": {
        "forward": ((282, 306, 318, 321, 322, 324), (309, 350, 362, 368, 370, 370)),
        "causal": ((180, 229, 262, 284, 295, 299), (191, 260, 298, 319, 333, 335)),
        "backward": ((198, 238, 264, 279, 287, 291), (214, 260, 291, 310, 318, 322)),
    },
    "fa3": {
        "forward": ((333, 392, 460, 476, 496, 497), (467, 565, 625, 638, 646, 648)),
        "causal": ((197, 265, 371, 420, 460, 473), (292, 423, 521, 579, 602, 616)),
        "backward": ((272, 363, 422, 453, 472, 474), (316, 424, 501, 542, 559, 561)),
    },
}
ATTENTION_KERNELS = tuple(_ATTENTION_RATES)
_RAGGED_SHARE = 0.87
"""Of those rates, which are for equal lengths, what the measured step's packed sequences reached."""
_BACKWARD_FLOPS = 2.5


def streaming_seconds(moved: float, kernels: int = 1) -> float:
    return kernels * KERNEL_S + moved / BANDWIDTH


def product_seconds(rows: int, columns: int, depth: int, count: int, read: int, written: int) -> float:
    """Of `count` products in one kernel. The factors' bytes move meanwhile, and the result's afterwards."""
    multiplying = _flops_in_waves(rows, columns, depth, count) / _tile_rate()
    return max(multiplying, read / BANDWIDTH) + streaming_seconds(written)


def _flops_in_waves(rows: int, columns: int, depth: int, count: int = 1) -> int:
    """With the tile that wastes least. A wave that is not full takes as long as one that is."""

    def with_tile(height: int, width: int) -> int:
        tiles = count * -(-rows // height) * -(-columns // width)
        return -(-tiles // MULTIPROCESSORS) * MULTIPROCESSORS * 2 * height * width * depth

    return min(with_tile(*tile) for tile in _TILES)


@cache
def _tile_rate() -> float:
    """That at which the measured product takes its measured time."""
    side = _MEASURED_SIDE
    return _flops_in_waves(side, side, side) / (2 * side**3 / _MEASURED_RATE - streaming_seconds(2 * side**2))


@cache
def attention_seconds(
    kernel: str, lengths: Sequence[int], heads: int, width: int, *, causal: bool, backward: bool
) -> float:
    """Both kernels pad a head to a multiple of 32. Below the shortest length listed, rates fall with it."""
    tokens, padded = np.array([each for each in lengths if each], float), -(-width // 32) * 32

    def rate(table: str) -> np.ndarray:
        narrow, wide = (np.interp(np.log2(tokens), _LENGTHS, row) for row in _ATTENTION_RATES[kernel][table])
        return narrow + (wide - narrow) * np.interp(padded, (64, 128), (0, 1))

    rates = rate("backward" if backward else "forward") * np.minimum(1, tokens / 2 ** _LENGTHS[0])
    flops = 4 * heads * padded * tokens**2 * (_BACKWARD_FLOPS if backward else 1)
    if causal:
        flops, rates = flops / 2, rates * rate("causal") / rate("forward")
    return float((flops / (rates * 1e12 * _RAGGED_SHARE)).sum())


def transfer_seconds(moved: float, hops: int) -> float:
    """`moved` is what a rank sends, or receives if that is more."""
    return hops * NVLINK_HOP_S + moved / NVLINK_BANDWIDTH
