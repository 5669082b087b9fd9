"""Cluster files, written by `plait profile` or by hand. docs/reference/planning.md has the format."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from plait.core.durable import atomic_write
from plait.core.errors import PlaitError
from plait.core.phases import AttentionKernel, Cost
from plait.cost.cluster import GPUS, MOST_DEVICES, Cluster, Link, like, named_cluster
from plait.cost.measured import MeasuredPhase, PassCosts
from plait.recipe.constraints import Range
from plait.recipe.entries import Entry, from_file, from_python
from plait.recipe.parsing import parse
from plait.recipe.settings import PhaseName

VERSION = 1
Devices = Annotated[int, Range(least=1, most=MOST_DEVICES)]
# The floors catch figures in TFLOP/s, GB or MB.
Rate = Annotated[float, Range(least=1e6, most=1e21)]
Flops = Annotated[float, Range(least=1e8, most=1e21)]
Seconds = Annotated[float, Range(least=0, most=100)]
Terms = tuple[Seconds, Seconds, Seconds, Seconds]


@dataclass(frozen=True)
class _Link:
    bandwidth: Rate
    latency: Seconds


@dataclass(frozen=True)
class _Passes:
    forward: Terms
    backward: Terms


@dataclass(frozen=True)
class _Phase:
    first: _Passes
    middle: _Passes
    last: _Passes


@dataclass(frozen=True)
class _File:
    version: int
    device_type: Literal["cuda", "cpu"]
    devices: Devices
    devices_per_node: Devices
    precision: Literal["bf16", "fp32"]
    flops: Flops
    memory: Rate
    memory_bandwidth: Rate
    inside: _Link | None = None
    between: _Link | None = None
    phases: dict[str, _Phase] = field(default_factory=dict)
    attention: dict[PhaseName, AttentionKernel] = field(default_factory=dict)


def open_cluster(name: str | os.PathLike[str]) -> Cluster:
    """Opens `h100:64`, `cluster.json` or `cluster.json:64`. The count after the colon overrides a file's."""
    text = os.fspath(name)
    if os.path.lexists(text):
        return read_cluster(Path(text))
    file, _, count = text.rpartition(":")
    if os.path.lexists(file) and file.lower() not in GPUS and re.fullmatch("[0-9]{1,9}", count):
        if not 1 <= int(count) <= MOST_DEVICES:
            raise PlaitError(f"the cluster {text!r} has {count} devices; give 1 to {MOST_DEVICES:,}")
        return read_cluster(Path(file), int(count))
    return named_cluster(text)


def read_cluster(path: Path, devices: int | None = None) -> Cluster:
    return _parsed(from_file(path, "cluster file"), path, devices)


def from_content(content: Mapping[str, Any], name: str) -> Cluster:
    return _parsed(from_python(content, name), name, None)


def _parsed(entry: Entry, path: object, devices: int | None) -> Cluster:
    version = entry.value.get("version") if isinstance(entry.value, dict) else None
    if version is None:
        raise PlaitError(
            f"{path} is not a cluster file, since it has no version; write one with plait profile"
        )
    if isinstance(version.value, int) and version.value != VERSION:
        raise version.error(
            f"the cluster file has version {version.value}, and this plait reads {VERSION}; upgrade plait"
        )
    file: _File = parse(entry, _File)
    count, typical = devices or file.devices, like(file.device_type, file.flops)
    for key, needed in (
        ("inside", min(count, file.devices_per_node) > 1),
        ("between", count > file.devices_per_node),
    ):
        if needed and getattr(file, key) is None:
            raise PlaitError(
                f"{path} has no link {key} nodes, which {count} devices need; "
                f"profile on more devices, or add {key}: {{bandwidth: bytes a second, latency: seconds}}"
            )
    inside, between = (
        Link(**asdict(link)) if link else typical.between for link in (file.inside, file.between)
    )
    measured = {
        key: MeasuredPhase(
            *(
                PassCosts(Cost(*each.forward), Cost(*each.backward))
                for each in (found.first, found.middle, found.last)
            )
        )
        for key, found in file.phases.items()
    }
    if any(not each.last.forward.linear for each in measured.values()):
        raise PlaitError(f"{path} has a phase whose last block takes no time; profile again")
    gpu = replace(
        typical,
        flops=file.flops,
        memory=int(file.memory),
        memory_bandwidth=file.memory_bandwidth,
        # Where a node has one device, a ring's rate is the network's.
        inside=inside if file.inside else between,
        between=between,
        precision=file.precision,
        measured=measured,
        measured_attention=file.attention,
    )
    return Cluster.of(gpu, count, file.devices_per_node)


def content_of(cluster: Cluster) -> dict[str, Any]:
    gpu, nodes = cluster.gpu, len(set(cluster.node_of_rank))
    return {
        "version": VERSION,
        "device_type": gpu.kind,
        "devices": len(cluster),
        "devices_per_node": cluster.per_node,
        "precision": gpu.precision,
        "flops": gpu.flops,
        "memory": gpu.memory,
        "memory_bandwidth": gpu.memory_bandwidth,
        "inside": asdict(gpu.inside) if cluster.per_node > 1 else None,
        "between": asdict(gpu.between) if nodes > 1 else None,
        "phases": {
            key: {
                place: {way: list(cost.values()) for way, cost in ways.items()}
                for place, ways in asdict(found).items()
            }
            for key, found in gpu.measured.items()
        },
    } | ({"attention": dict(gpu.measured_attention)} if gpu.measured_attention else {})


def write_cluster(cluster: Cluster, path: Path) -> None:
    try:
        with atomic_write(path, f".{path.name}.{os.getpid()}") as partial:
            partial.write_text(json.dumps(content_of(cluster), indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise PlaitError(f"cannot write {path} ({error.strerror}); choose another file") from error
