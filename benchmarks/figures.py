"""How figures are written: with their spread over repeats, and with the hardware that gave them."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from statistics import median


def spread(values: Sequence[float], style: str = ".2f") -> str:
    if len(values) == 1:
        return f"{values[0]:{style}}"
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def hardware() -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, KeyError):
        facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
        processor = f"{facts['model name']} (family {facts['cpu family']})"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"{os.cpu_count()} cores of {processor}, with {libraries}"
