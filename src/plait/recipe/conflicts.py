"""Keys that are each valid, but not together."""

from collections.abc import Iterator
from itertools import combinations

from plait.core.parts import BACKBONE
from plait.recipe.pieces import PIECE_KEYS, PieceSettings, TransformerSettings
from plait.recipe.settings import ModelSettings, ParallelSettings, Recipe

# A section, and two of its keys of which a recipe gives at most one.
ALTERNATIVES = (
    ("model", "pretrained", "backbone"),
    ("train", "steps", "epochs"),
    ("train", "warmup_steps", "warmup_ratio"),
)

Conflict = tuple[list[str], str]


def conflicts(recipe: Recipe) -> Iterator[Conflict]:
    """The dotted keys at fault, with the message for them."""
    for section, *pair in ALTERNATIVES:
        if all(getattr(getattr(recipe, section), name) for name in pair):
            keys = [f"{section}.{name}" for name in pair]
            yield keys, f"{' and '.join(keys)} are both set. Keep one."
    if not (recipe.data.path or recipe.data.shapes):
        yield ["data"], "data.path is required. Add it, as a path."
    for phase, piece in {BACKBONE: recipe.model.backbone, **recipe.model.pieces}.items():
        if piece and piece.is_inline:
            yield from _dimension_conflicts(PIECE_KEYS[phase], piece)
    if not recipe.model.pretrained:
        yield from _composition_conflicts(recipe.model)
    yield from _lora_conflicts(recipe.model)
    yield from _layout_conflicts(recipe.parallel)


def is_consistent(recipe: Recipe) -> bool:
    return next(conflicts(recipe), None) is None


def _dimension_conflicts(key: str, piece: PieceSettings) -> Iterator[Conflict]:
    if piece.pretrained:
        yield [key], f"{key} has both pretrained and {piece.dimensions[0]}. Give a checkpoint or dimensions."
    if isinstance(piece, TransformerSettings):
        if not (piece.layers and piece.hidden):
            yield [key], f"{key} has dimensions, and so needs layers and hidden. Add them."
        elif piece.hidden % piece.query_heads or piece.query_heads % (piece.kv_heads or 1):
            yield (
                [key],
                f"{key}.heads is {piece.query_heads}. It must divide hidden, and kv_heads must divide it.",
            )


def _composition_conflicts(model: ModelSettings) -> Iterator[Conflict]:
    if not model.backbone:
        message = (
            "model.pretrained or model.backbone is required. Give a hub name or a folder: "
            "of a whole model as the first, or of a language model to compose one around as the second."
        )
        yield ["model"], message
        return
    for phase, piece in {BACKBONE: model.backbone, **model.pieces}.items():
        if not (piece.pretrained or piece.is_inline):
            key = PIECE_KEYS[phase]
            yield [key], f"{key}.pretrained is required to compose a model. Add it, as a hub name or folder."
    if model.processor:
        message = (
            "model.processor is set, but a model composed around model.backbone has no processor of its own. "
            "Remove it, and use the pieces' settings, such as model.encoders.vision.max_tiles."
        )
        yield ["model.processor", "model.backbone"], message


def _lora_conflicts(model: ModelSettings) -> Iterator[Conflict]:
    if not (lora := model.lora):
        return
    for name in ("parts", "targets"):
        if not getattr(lora, name):
            yield [f"model.lora.{name}"], f"model.lora.{name} is empty. Name one, or set model.lora to null."
    lists = {
        "model.lora.parts": lora.parts,
        "model.lora.also_train": lora.also_train,
        "model.freeze": model.freeze,
    }
    for one, other in combinations(lists, 2):
        if both := sorted(set(lists[one]) & set(lists[other])):
            yield [one, other], f"{one} and {other} both list {both[0]}. Keep it in one."


def _layout_conflicts(parallel: ParallelSettings) -> Iterator[Conflict]:
    settled, strategy = parallel.with_preset(), parallel.settled_strategy
    for name, layout in parallel.layout.given.items():
        key = f"parallel.layout.{name}"
        if layout.virtual_stages > 1 and (name != BACKBONE or layout.pp == 1):
            yield [key], f"{key}.virtual_stages interleaves a backbone whose pp is 2 or more. Set it to 1."
        if layout.pp > 1 and strategy.placement == "replicated":
            yield (
                [key],
                f"{key}.pp is {layout.pp}, but {strategy.name} has no pipeline. Use monolithic or disttrain.",
            )
        if max(layout.tp, layout.pp) > 1 and strategy.placement == "chained" and name != BACKBONE:
            degree = f"{key}.{'pp' if layout.pp > 1 else 'tp'}"
            yield (
                [key],
                f"{degree} is set, but under {strategy.name} only the backbone has a layout. Use disttrain.",
            )
    if settled.schedule.reorder and strategy.placement == "replicated":
        key = "parallel.schedule.reorder"
        yield [key], f"{key} reorders a pipeline, and {strategy.name} has none. Use monolithic or disttrain."
    for name in ("balance", "nodewise"):
        if settled.is_pipelined and getattr(settled.schedule, name):
            key = f"parallel.schedule.{name}"
            yield (
                [key],
                f"{key} is for layouts without a pipeline. Use parallel.schedule.reorder=[intra] instead.",
            )
    yield from _placement_conflicts(settled)


def _placement_conflicts(settled: ParallelSettings) -> Iterator[Conflict]:
    strategy, schedule = settled.settled_strategy, settled.schedule
    if settled.placement not in ("auto", strategy.device_sharing):
        key = "parallel.placement"
        yield [key], f"{key} is {settled.placement}, which {strategy.name} is not. Leave one of them to auto."
    nested = strategy.placement == "nested" and settled.is_pipelined
    if schedule.bubbles != "none" and not nested:
        key = "parallel.schedule.bubbles"
        yield (
            [key],
            f"{key} is for optimus, and for auto with a backbone that has a tp or a pp. Leave it out.",
        )
    if nested and "inter" in (schedule.reorder or ()):
        key = "parallel.schedule.reorder"
        yield (
            [key],
            f"{key} has inter, but {strategy.name} orders microbatches itself. Use monolithic or disttrain.",
        )
    for name, layout in settled.layout.given.items():
        if nested and layout.sharding == "full":
            key = f"parallel.layout.{name}.sharding"
            yield (
                [key],
                f"{key} is full, but {strategy.name} cannot keep replicas in step. Use monolithic.",
            )
