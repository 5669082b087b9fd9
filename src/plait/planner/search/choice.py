"""One point in the space of plans."""

from dataclasses import dataclass, replace
from functools import cached_property

from plait.core.parts import BACKBONE
from plait.planner.layouts import Layouts, as_settings
from plait.recipe import Layout, Recipe
from plait.strategies import Strategy


@dataclass(frozen=True)
class Choice:
    strategy: Strategy
    """The one that runs."""
    parts: tuple[tuple[str, Layout], ...]
    tokens: int
    """The most tokens in a microbatch."""

    @classmethod
    def of(cls, strategy: Strategy, layouts: Layouts, tokens: int) -> "Choice":
        return cls(strategy, tuple(sorted(layouts.items())), tokens)

    @cached_property
    def layouts(self) -> Layouts:
        return dict(self.parts)

    @property
    def backbone(self) -> Layout:
        return self.layouts[BACKBONE]

    @property
    def family(self) -> tuple[object, ...]:
        """The traits that most set a choice apart from others."""
        return self.strategy, self.backbone.tp, self.backbone.pp, self.backbone.sharding

    @cached_property
    def techniques(self) -> int:
        """The number of techniques beyond ZeRO-1 data parallelism, summed over the parts."""
        used = [self.strategy.placement == "separate"]
        for _, each in self.parts:
            used += [each.tp > 1, each.pp > 1, each.virtual_stages > 1]
            used += [each.sharding == "full", each.recompute not in (None, "none")]
        return sum(used)

    @cached_property
    def but_for_recomputation(self) -> "Choice":
        return replace(self, parts=tuple((name, replace(each, recompute=None)) for name, each in self.parts))

    def recomputes_no_less(self, other: "Choice") -> bool:
        order = [None, "none", "selective", "full"]
        pairs = zip(self.parts, other.parts, strict=True)
        return all(order.index(own.recompute) >= order.index(its.recompute) for (_, own), (_, its) in pairs)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.strategy, self.parts, self.tokens))

    def applied_to(self, recipe: Recipe) -> Recipe:
        parallel = replace(
            recipe.parallel,
            strategy=self.strategy.name,
            placement=self.strategy.device_sharing,
            layout=as_settings(self.layouts, self.strategy),
            microbatch_tokens=self.tokens,
        )
        return replace(recipe, parallel=parallel)
