"""The wording that the reports share, and users' text on a terminal."""

import re

from rich.console import Console

CAUSES = {
    "pipeline": "waiting for other stages",
    "imbalance": "waiting for busier ranks",
    "transfers": "transferring activations",
    "tensor": "in tensor-parallel collectives",
    "gradients": "reducing gradients",
    "weights": "gathering weights",
    "data": "waiting for data",
    "between steps": "between steps",
}
"""The causes of idle time, in words."""
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escapes control characters, so that a row or a file name cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def plain_console(*, stderr: bool = False) -> Console:
    """A console that reads no markup or emoji codes in strings, and never breaks a path across lines."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
