"""The keys that say how each part is spread over devices."""

from dataclasses import dataclass, fields
from typing import Literal

from plait.core.parts import BACKBONE
from plait.recipe.constraints import Count


@dataclass(frozen=True)
class Layout:
    """One phase's parallel layout. A projector follows its encoder or generator."""

    dp: Count | None = None
    """The data-parallel degree. None takes the devices that are left."""
    tp: Count = 1
    """The tensor-parallel degree."""
    pp: Count = 1
    """The pipeline-parallel degree."""
    virtual_stages: Count = 1
    """The stages on each pipeline rank. More than 1 interleaves them."""
    recompute: Literal["none", "selective", "full"] | None = None
    """Activation checkpointing. None is the least that fits in memory."""
    sharding: Literal["optimizer", "full"] | None = None
    """`optimizer` is ZeRO-1 and `full` is FSDP. None is ZeRO-1, or the backbone's under monolithic."""
    sequence_parallel: bool | None = None
    """Whether TP ranks also split the sequence. None is on, or the backbone's under monolithic."""


@dataclass(frozen=True)
class LayoutSettings:
    vision: Layout | None = None
    audio: Layout | None = None
    backbone: Layout | None = None
    image_generator: Layout | None = None

    @property
    def given(self) -> dict[str, Layout]:
        return {field.name: layout for field in fields(self) if (layout := getattr(self, field.name))}

    @property
    def is_flat(self) -> bool:
        return all(layout.pp == 1 for layout in self.given.values())

    @property
    def shards(self) -> bool:
        return any(layout.sharding == "full" for layout in self.given.values())

    @property
    def nests(self) -> bool:
        """Whether each replica of a part can lie within one of the backbone's."""
        backbone = self.backbone or Layout()
        return all(backbone.tp % each.tp == backbone.pp % each.pp == 0 for each in self.given.values())

    def can_share(self, devices: int | Literal["auto"]) -> bool:
        """Whether some strategy can give every part all the devices, with the degrees that are given."""
        others = [layout for name, layout in self.given.items() if name != BACKBONE]
        if not any(layout.dp or layout.tp * layout.pp > 1 for layout in others):
            return True
        counts = {layout.dp * layout.tp * layout.pp for layout in self.given.values() if layout.dp}
        return len({*counts, devices} - {"auto"}) <= 1 and (self.is_flat or (self.nests and not self.shards))
