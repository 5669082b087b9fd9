"""Train multimodal LLMs with every device busy and every gradient exact.

The names in `__all__`, here and in `balancing` and `families`, are the whole public Python interface.
"""

from plait.api import check_data, demo, export, generate, load, plan, profile, report, simulate, train, verify
from plait.core.errors import PlaitError
from plait.core.step import Step

__all__ = [
    "PlaitError",
    "Step",
    "check_data",
    "demo",
    "export",
    "generate",
    "load",
    "plan",
    "profile",
    "report",
    "simulate",
    "train",
    "verify",
]
