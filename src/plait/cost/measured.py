"""A phase's costs as a profile found them: on one device, without recomputation."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, replace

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
    """Hashes all that a measurement depends on. Cluster files store it, so it must not change."""
    # A backbone in which only new tokens learn does the work of a frozen one behind a part that trains.
    only_tokens = phase in trainable and bool(sizes[phase].new_rows)
    trainable = set(trainable) - {phase} if only_tokens else trainable
    facts = [
        (sizes[part].parameters, sizes[part].blocks, sizes[part].width, sizes[part].heads, part in trainable)
        for part in parts_of(phase)
    ]
    upstream = only_tokens or any(part in trainable for part in upstream_of(phase))
    return f"{phase}-{zlib.crc32(repr((facts, upstream)).encode()):08x}"


def converted(measured: PassCosts, wanted: PassCosts, probed: PassCosts) -> PassCosts:
    """Scales measured costs by the modelled ratio of the `wanted` kernels to the `probed` ones."""
    return PassCosts(
        _in_proportion(measured.forward, wanted.forward, probed.forward),
        _in_proportion(measured.backward, wanted.backward, probed.backward),
    )


def scaled(measured: Cost, wanted: Cost, plain: Cost) -> Cost:
    """Scales a measured cost by the modelled ratio of the `wanted` layout to the `plain` one."""
    # What a pass takes to launch does not shrink with its matrices.
    longer = max(1.0, wanted.linear / plain.linear) if plain.linear else 1.0
    return replace(_in_proportion(measured, wanted, plain), fixed=measured.fixed * longer)


def _in_proportion(measured: Cost, wanted: Cost, known: Cost) -> Cost:
    terms = zip(astuple(measured), astuple(wanted), astuple(known), strict=True)
    return Cost(*(each * (new / old if old else 1.0) for each, new, old in terms))
