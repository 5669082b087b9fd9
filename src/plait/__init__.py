"""Train multimodal LLMs with every device busy and every gradient exact.

The names in `__all__` are the whole public Python interface. The packages below are internal.
"""

from plait.api import check_data, demo, export, generate, load, plan, profile, simulate, train
from plait.core.errors import PlaitError

__all__ = [
    "PlaitError",
    "check_data",
    "demo",
    "export",
    "generate",
    "load",
    "plan",
    "profile",
    "simulate",
    "train",
]
