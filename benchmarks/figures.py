"""How figures are written: with their spread over repeats, and with the hardware that gave them."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from statistics import median

_NUMBER = re.compile(r"(?<![\w.])([-+]?\d+(?:,\d{3})*(?:\.\d+)?%?)(?!\w)")


def spread(values: Sequence[float], style: str = ".2f") -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def merged(outputs: Sequence[str]) -> str:
    """A benchmark's repeats as one. A number that varies gets its spread. Other differences are listed."""
    repeats = [each.splitlines() for each in outputs]
    if len(set(map(len, repeats))) > 1:
        return "\n".join(outputs)
    return "\n".join(map(_merged_line, zip(*repeats, strict=True)))


def _merged_line(lines: Sequence[str]) -> str:
    cells = [line.split("|") for line in lines]
    if len(set(map(len, cells))) > 1:
        return "\n".join(lines)
    return "|".join(map(_merged_text, zip(*cells, strict=True)))


def _merged_text(texts: Sequence[str]) -> str:
    pieces = [_NUMBER.split(text) for text in texts]
    if len({tuple(each[::2]) for each in pieces}) > 1:
        return "/".join(texts)
    return "".join(each[0] if len(set(each)) == 1 else _range_of(each) for each in zip(*pieces, strict=True))


def _range_of(numbers: Sequence[str]) -> str:
    ordered = sorted(numbers, key=lambda number: float(number.replace(",", "").rstrip("%")))
    return f"{ordered[len(ordered) // 2]} ({ordered[0]} to {ordered[-1]})"


def hardware() -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, KeyError):
        facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
        processor = f"{facts['model name']} (family {facts['cpu family']})"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"{os.cpu_count()} cores of {processor}, with {libraries}"
