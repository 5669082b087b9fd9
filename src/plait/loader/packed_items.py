"""A sample's items as bytes that travel with its shape.

A rank that only encodes an image thus learns where to find it without tokenizing the sample.
"""

import pickle
from dataclasses import replace

from plait.core.parts import GENERATORS
from plait.core.sample.preprocessor import Item, Sample

Items = dict[str, list[Item]]


def items_of(sample: Sample) -> Items:
    """The sample's items in each phase, with the loss weights of those that are generated."""
    return {
        phase: [replace(item, weight=sample.weight_of(item)) if phase in GENERATORS else item for item in own]
        for phase, own in sample.items.items()
        if own
    }


def pack_items(sample: Sample) -> bytes:
    # Every rank receives these, and tuples take a fraction of the bytes of named fields.
    fields = {phase: [tuple(vars(item).values()) for item in own] for phase, own in items_of(sample).items()}
    return pickle.dumps(fields) if fields else b""


def unpack_items(packed: bytes) -> Items:
    fields = pickle.loads(packed) if packed else {}
    return {phase: [Item(*each) for each in own] for phase, own in fields.items()}
