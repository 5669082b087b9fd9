"""Turns a failed allocation into the part, the item and the setting to change."""

from plait.core.errors import RankError
from plait.core.parts import AUDIO, BACKBONE, IMAGE_GENERATOR, VISION
from plait.core.program import Action, Microbatch
from plait.loader.data_loader import PreparedStep

_SMALLER_ITEMS = {
    BACKBONE: "data.max_length",
    VISION: "data.image.max_pixels",
    AUDIO: "data.max_length",
    IMAGE_GENERATOR: "model.generators.image.size",
}


class OutOfMemory(RankError):
    """A rank ran out of memory during a step."""


def in_action(rank: int, action: Action, step: PreparedStep) -> OutOfMemory:
    microbatch: Microbatch | None = getattr(action, "microbatch", None)
    if not (microbatch and microbatch.members):
        return OutOfMemory(
            f"rank {rank} ran out of memory at `{action}`. Lower parallel.microbatch_tokens, "
            "or set recompute or sharding: full in parallel.layout."
        )
    phase, tokens = microbatch.phase, step.batch.tokens_of(microbatch.phase)
    largest = max(microbatch.members, key=lambda member: tokens[member])
    item = f"{tokens[largest]:,} tokens"
    if step.place_of:
        file, row = step.place_of(step.sample_of(phase, largest))
        item += f", from {file}, row {row}"
    layout = f"set recompute, or raise tp, in parallel.layout.{phase}"
    if len(microbatch.members) == 1:
        work, remedy = f"one item of {item}", f"{layout.capitalize()}, or lower {_SMALLER_ITEMS[phase]}"
    else:
        total = tokens[list(microbatch.members)].sum()
        work = f"{len(microbatch.members)} items with {total:,} tokens, the largest of {item}"
        remedy = f"Lower parallel.microbatch_tokens, or {layout}"
    return OutOfMemory(f"rank {rank} ran out of memory in the {phase} part, on {work}. {remedy}.")
