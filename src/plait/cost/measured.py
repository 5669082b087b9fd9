"""A phase's costs as a profile found them: on one device, without recomputation."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass

from plait.core.parts import PartSize, parts_of, upstream_of
from plait.core.phases import Cost


@dataclass(frozen=True)
class PassCosts:
    forward: Cost
    backward: Cost


@dataclass(frozen=True)
class MeasuredPhase:
    first: PassCosts
    """The first block, with the stem."""
    middle: PassCosts
    last: PassCosts
    """The last block, with the head and any projector. Of a part with one block, all of it."""

    def of_blocks(self, blocks: range, total: int) -> PassCosts:
        last = blocks.stop == total
        first = blocks.start == 0 and total > 1
        counted = (self.first, first), (self.middle, len(blocks) - first - last), (self.last, last)
        return PassCosts(
            sum((each.forward * count for each, count in counted), Cost()),
            sum((each.backward * count for each, count in counted), Cost()),
        )


def fingerprint(phase: str, sizes: Mapping[str, PartSize], trainable: Collection[str]) -> str:
    """Of all that a measurement holds for. Cluster files store it, so it must not change."""
    facts = [
        (sizes[part].parameters, sizes[part].blocks, sizes[part].width, sizes[part].heads, part in trainable)
        for part in parts_of(phase)
    ]
    upstream = any(part in trainable for part in upstream_of(phase))
    return f"{phase}-{zlib.crc32(repr((facts, upstream)).encode()):08x}"


def scaled(measured: Cost, wanted: Cost, plain: Cost) -> Cost:
    """By as much as the model expects a `wanted` layout to differ from the `plain` one."""
    factors = [new / old if old else 1.0 for new, old in zip(astuple(wanted), astuple(plain), strict=True)]
    linear, quadratic, head, _ = (
        each * factor for each, factor in zip(astuple(measured), factors, strict=True)
    )
    # What a pass takes to launch does not shrink with its matrices.
    return Cost(linear, quadratic, head, measured.fixed * max(1.0, factors[0]))
