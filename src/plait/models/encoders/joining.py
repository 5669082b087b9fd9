"""Joining neighbouring tokens side by side into rows. Zeros fill an edge that `merge` does not divide."""

from torch import Tensor
from torch.nn.functional import pad


def join_runs(tokens: Tensor, merge: int) -> Tensor:
    """(length, width) as rows of `merge` consecutive tokens."""
    length, width = tokens.shape
    if length % merge:
        tokens = pad(tokens, (0, 0, 0, -length % merge))
    return tokens.reshape(-1, merge * width)


def join_squares(grids: Tensor, merge: int) -> Tensor:
    """(images, down, across, width) as rows of `merge` by `merge` tokens, all in reading order."""
    _, down, across, width = grids.shape
    if down % merge or across % merge:
        grids = pad(grids, (0, 0, 0, -across % merge, 0, -down % merge))
    squares = grids.unflatten(2, (-1, merge)).unflatten(1, (-1, merge)).transpose(2, 3)
    return squares.reshape(-1, merge * merge * width)
