"""Integer arithmetic that Python has no name for."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_Integers = TypeVar("_Integers", int, NDArray[np.int64])


def ceil_div(dividend: _Integers, divisor: int) -> _Integers:
    return -(-dividend // divisor)
