"""Completes the layouts that a recipe gives, or refuses them with the nearest that work."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from plait.core.errors import PlaitError
from plait.core.parts import BACKBONE, ENCODERS, PHASE_NAMES, PartSize
from plait.recipe import Layout, LayoutSettings, ParallelSettings
from plait.strategies import Strategy

Layouts = dict[str, Layout]
_SUGGESTIONS = 3


def least_devices(parallel: ParallelSettings, sizes: Mapping[str, PartSize]) -> int:
    """The devices that the layouts need, with one replica wherever that number is open."""
    counts = [devices_of(layout) for layout in _given(parallel, sizes).values()]
    return sum(counts) if parallel.settled_strategy.placement == "separate" else math.lcm(*counts)


def check_given(parallel: ParallelSettings, sizes: Mapping[str, PartSize]) -> None:
    """Refuses the layouts that no number of devices can run."""
    for name, layout in _given(parallel, sizes).items():
        _check_width(name, layout, sizes[name])
        _check_depth(name, layout, sizes[name].blocks)


def complete_layouts(parallel: ParallelSettings, sizes: Mapping[str, PartSize], devices: int) -> Layouts:
    """A layout for each of the model's phases, with nothing left open."""
    strategy, layouts = parallel.settled_strategy, _given(parallel, sizes)
    check_given(parallel, sizes)
    usual = Layout(sharding="optimizer", sequence_parallel=True)
    if strategy.placement == "chained":
        usual = _with_defaults(layouts[BACKBONE], usual)
    layouts = {name: _with_defaults(layout, usual) for name, layout in layouts.items()}
    if strategy.placement == "separate":
        others = {name: replace(each, dp=each.dp or 1) for name, each in layouts.items() if name != BACKBONE}
        backbone, left = layouts[BACKBONE], devices - sum(map(devices_of, others.values()))
        if left < devices_of(backbone):
            raise PlaitError(_too_few(parallel, sizes, devices, left))
        return (
            layouts | others | {BACKBONE: replace(backbone, dp=backbone.dp or left // devices_of(backbone))}
        )
    backbone = _covering(BACKBONE, layouts[BACKBONE], sizes[BACKBONE], devices, strategy)
    if strategy.placement == "nested":
        layouts = _nested(parallel, layouts, sizes, backbone)
    return {
        name: backbone
        if name == BACKBONE
        else _following(name, layout, sizes[name], backbone, strategy)
        if strategy.placement == "chained"
        else _covering(name, layout, sizes[name], devices, strategy)
        for name, layout in layouts.items()
    }


def as_settings(layouts: Layouts, strategy: Strategy) -> LayoutSettings:
    """Turns layouts into a recipe's settings. Where the parts are chained, only the backbone has degrees."""
    following = [name for name in layouts if name != BACKBONE and strategy.placement == "chained"]
    return LayoutSettings(**layouts | {name: replace(layouts[name], dp=None, tp=1) for name in following})


def _given(parallel: ParallelSettings, sizes: Mapping[str, PartSize]) -> Layouts:
    return {name: parallel.layout.given.get(name, Layout()) for name in PHASE_NAMES if name in sizes}


def _with_defaults(layout: Layout, usual: Layout) -> Layout:
    sequence_parallel = (
        usual.sequence_parallel if layout.sequence_parallel is None else layout.sequence_parallel
    )
    return replace(
        layout,
        recompute=layout.recompute or "none",
        sharding=layout.sharding or usual.sharding,
        sequence_parallel=sequence_parallel,
    )


def devices_of(layout: Layout) -> int:
    return (layout.dp or 1) * layout.tp * layout.pp


def _covering(name: str, layout: Layout, size: PartSize, devices: int, strategy: Strategy) -> Layout:
    completed = replace(layout, dp=layout.dp or max(1, devices // devices_of(layout)))
    if devices_of(completed) != devices:
        raise PlaitError(
            f"parallel.layout.{name} is {_spell(layout)}, but it must cover the {devices} devices. "
            f"The nearest layouts that do: {_nearest(layout, devices, size, strategy)}."
        )
    return completed


def _nested(
    parallel: ParallelSettings, layouts: Layouts, sizes: Mapping[str, PartSize], backbone: Layout
) -> Layouts:
    """Each replica of another part lies on the devices of one backbone replica."""
    strategy = parallel.settled_strategy
    given = {
        name: layout for name, layout in layouts.items() if name in ENCODERS and name in parallel.layout.given
    }
    if strategy.ties_encoders and given:
        first, model = max(given.items(), key=lambda pair: pair[1].tp * pair[1].pp)
        for name in (name for name in layouts if name in ENCODERS):
            if name in given and (given[name].tp, given[name].pp) != (model.tp, model.pp):
                raise PlaitError(
                    f"parallel.layout.{name} is {_spell(given[name])}, but {strategy.name} schedules the "
                    f"encoders as one; give it {first}'s {_spell(model)}, or set parallel.strategy=auto"
                )
            layouts = layouts | {name: replace(layouts[name], tp=model.tp, pp=model.pp)}
            _check_width(name, layouts[name], sizes[name])
            _check_depth(name, layouts[name], sizes[name].blocks)
    for name, layout in layouts.items():
        if backbone.tp % layout.tp or backbone.pp % layout.pp:
            nearest = replace(
                layout, dp=None, tp=math.gcd(layout.tp, backbone.tp), pp=math.gcd(layout.pp, backbone.pp)
            )
            raise PlaitError(
                f"parallel.layout.{name} is {_spell(layout)}, but on shared devices its tp and pp must "
                f"divide the backbone's {_spell(backbone)}. The nearest that works is {_spell(nearest)}."
            )
    return layouts


def _following(name: str, layout: Layout, size: PartSize, backbone: Layout, strategy: Strategy) -> Layout:
    """A chained part takes what its heads allow of the backbone's `tp`, and has replicas on the rest."""
    tp = max(tp for tp in widths(size) if backbone.tp % tp == 0)
    dp = (backbone.dp or 1) * backbone.tp // tp
    if layout.dp not in (None, dp):
        raise PlaitError(
            f"parallel.layout.{name}.dp is {layout.dp}, but under {strategy.name} it follows the "
            f"backbone; set it to {dp}, leave it out, or set parallel.strategy=disttrain"
        )
    return replace(layout, dp=dp, tp=tp)


def widths(size: PartSize) -> list[int]:
    return [tp for tp in range(1, size.heads + 1) if size.splits_over(tp)]


def _check_width(name: str, layout: Layout, size: PartSize) -> None:
    if not size.splits_over(layout.tp):
        nearest = sorted(widths(size), key=lambda tp: abs(tp - layout.tp))[:_SUGGESTIONS]
        reason = f"has {size.heads} attention heads and {size.num_kv_heads} key heads, which do not split so"
        raise PlaitError(
            f"parallel.layout.{name} is {_spell(layout)}, but that part "
            f"{reason if size.heads > 1 else 'runs whole'}. "
            f"The nearest layouts that work: {', '.join(_spell(replace(layout, tp=tp)) for tp in nearest)}."
        )


def _check_depth(name: str, layout: Layout, blocks: int) -> None:
    if layout.pp * layout.virtual_stages > blocks:
        pp = min(layout.pp, blocks)
        nearest = replace(layout, pp=pp, virtual_stages=blocks // pp if pp > 1 else 1)
        whole = "runs whole" if blocks == 1 else f"has only {blocks} blocks"
        raise PlaitError(
            f"parallel.layout.{name} is {_spell(layout)}, but that part {whole}. "
            f"The nearest layout that works is {_spell(nearest)}."
        )


def _too_few(parallel: ParallelSettings, sizes: Mapping[str, PartSize], devices: int, left: int) -> str:
    needed, layouts = least_devices(parallel, sizes), _given(parallel, sizes)
    strategy = parallel.settled_strategy
    counts = ", ".join(f"{name} {devices_of(layout)}" for name, layout in layouts.items())
    remedies = [f"Set parallel.devices={needed}"]
    if devices >= len(layouts):
        # Where the other parts leave the backbone nothing, they shrink to a device each.
        others = "" if left > 0 else "each other part {dp: 1, tp: 1, pp: 1} and "
        room = left if left > 0 else devices - len(layouts) + 1
        nearest = _nearest(layouts[BACKBONE], room, sizes[BACKBONE], strategy)
        remedies += [f"give {others}the backbone one of {nearest}"]
    remedies += ["share them with parallel.strategy=monolithic and a layout for the backbone alone"]
    return (
        f"parallel.layout needs {needed} devices ({counts}), since under {strategy.name} each part has its "
        f"own, but there are {devices}. {', or '.join(remedies)}."
    )


def _nearest(layout: Layout, devices: int, size: PartSize, strategy: Strategy) -> str:
    def working() -> Iterator[Layout]:
        for tp in widths(size):
            for pp in range(1, 1 + (1 if strategy.placement == "replicated" else size.blocks)):
                if devices % (tp * pp) == 0:
                    chunks = min(layout.virtual_stages, size.blocks // pp) if pp > 1 else 1
                    yield replace(layout, dp=devices // (tp * pp), tp=tp, pp=pp, virtual_stages=chunks)

    def distance(other: Layout) -> tuple[int, int]:
        return abs(other.tp - layout.tp) + abs(other.pp - layout.pp), abs(other.tp - layout.tp)

    return ", ".join(map(_spell, sorted(working(), key=distance)[:_SUGGESTIONS]))


def _spell(layout: Layout) -> str:
    shown = {
        "dp": layout.dp,
        "tp": layout.tp > 1 and layout.tp,
        "pp": layout.pp,
        "virtual_stages": layout.virtual_stages > 1 and layout.virtual_stages,
    }
    return "{" + ", ".join(f"{key}: {value}" for key, value in shown.items() if value) + "}"
