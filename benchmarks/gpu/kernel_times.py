"""A step's kernels, from the profiler's trace. These are the figures that calibrate the traced GPU."""

import json
from collections import Counter
from pathlib import Path

# A CPU has no kernels. Its operators stand in, though they nest.
_EVENTS = {
    "cuda": ("kernels and copies", ("kernel", "gpu_memcpy", "gpu_memset")),
    "cpu": ("operators", ("cpu_op",)),
}
_LONGEST_NAME = 200


def kernel_table(trace: Path, device: str) -> list[str]:
    """Its lines: the totals, a blank, two of heading, and then each kernel, the costliest first."""
    what, categories = _EVENTS[device]
    calls, microseconds = Counter(), Counter()
    for event in json.loads(trace.read_bytes())["traceEvents"]:
        if event.get("cat") in categories:
            calls[event["name"]] += 1
            microseconds[event["name"]] += event["dur"]
    if not calls:
        return [f"The profiler recorded no {what}."]
    return [
        f"The first rows' step ran {calls.total():,} {what} in {microseconds.total() / 1e6:.3f} s.",
        "",
        "| ms | calls | name |",
        "|---|---|---|",
        *(
            f"| {spent / 1000:.2f} | {calls[name]} | `{name[:_LONGEST_NAME]}` |"
            for name, spent in microseconds.most_common()
        ),
    ]
