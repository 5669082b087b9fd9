"""Seeded random layouts, as rows of the exactness table."""

import random
from typing import NamedTuple

from tests.support.cases import EPOCH, PIECES, PROJECTORS, SMALL, Case, ComposedCase, training_only
from tests.support.models.families import FAMILIES

# A backbone has 4 blocks and 4 heads here, with 2 key heads. An encoder has 2 blocks and at least 2 heads.
_PIECES = [
    {},
    {"backbone": "qwen2", "vision": "clip", "audio": "wav2vec2"},
    {"backbone": "qwen3", "vision": "siglip2", "audio": "wav2vec2_stable"},
    {"backbone": "mistral", "vision": "dinov2", "generator": "v_prediction"},
    {"vision": "vit"},
    {"vision": "dinov2_registers"},
]
_STRATEGIES = ("monolithic", "disttrain", "orchmllm", "monolithic", "disttrain")


def keys_of(**layouts):
    return " ".join(f"parallel.layout.{name}.{key}" for name, keys in layouts.items() for key in keys.split())


_MONOLITHIC = "parallel.strategy=monolithic"
_SPLIT_AND_SHARDED = f"{_MONOLITHIC} {keys_of(backbone='tp=2 sharding=full')}"
_WOVEN = f"parallel.strategy=auto parallel.schedule.overlap=false {SMALL}"
# Padded windows are too long for the bubbles of so small a backbone.
_SHORT_CLIPS = f"{_WOVEN} model.encoders.audio.pad=false"
_ALL_SHARDED = keys_of(**dict.fromkeys(PIECES, "sharding=full"))
# What a random sample might miss.
CHOSEN = {
    2: [
        *(
            Case(f"{_MONOLITHIC} {keys_of(backbone=key)}", model="deep", conditions={"most_read": 0.65})
            for key in ("pp=2", "tp=2", "sharding=full")
        ),
        Case(keys_of(backbone="tp=2", vision="tp=2"), conditions={"symmetric": True}),
        ComposedCase(
            f"{_MONOLITHIC} {keys_of(backbone='tp=2 recompute=selective', audio='recompute=selective')}"
        ),
        ComposedCase(
            keys_of(backbone="tp=2 sequence_parallel=false recompute=selective", vision="tp=2"),
            model=_PIECES[5],
        ),
        ComposedCase(_ALL_SHARDED, "one_of_each"),
        ComposedCase(f"{_ALL_SHARDED} {SMALL}", conditions={"held_tokens": 40}),
        ComposedCase(f"{_ALL_SHARDED} {training_only('vision_projector')}", "one_row"),
        Case(
            f"{keys_of(backbone='sharding=full')} {SMALL} model.freeze=[vision,backbone]", "one_image", "tied"
        ),
        ComposedCase(
            f"{_SHORT_CLIPS} {keys_of(backbone='tp=2 recompute=selective', vision='recompute=full')}",
            model=_PIECES[1],
            conditions={"performs": ["of forward vision", "of backward audio", "in gaps"]},
        ),
        ComposedCase(
            f"{_SHORT_CLIPS} {keys_of(backbone='pp=2')}",
            conditions={"held_tokens": 60, "performs": ["recompute", "slices", "for the weights"]},
        ),
        Case(f"parallel.strategy=disttrain {SMALL} {keys_of(backbone='dp=1', vision='dp=1')}"),
        Case(f"parallel.strategy=optimus {SMALL} {keys_of(backbone='pp=2')}", model="deep"),
    ],
    3: [Case(f"{_MONOLITHIC} {keys_of(backbone='tp=3')} parallel.schedule.overlap=true", model="odd")],
    4: [
        ComposedCase(
            f"{_MONOLITHIC} {keys_of(backbone='tp=4')} train.grad_clip=0.2 train.lr=65536", model=_PIECES[2]
        ),
        Case(f"{keys_of(backbone='pp=2 virtual_stages=2 sharding=full')} {SMALL}", model="deep_tied"),
        ComposedCase(f"{keys_of(backbone='pp=2 sharding=full')} parallel.schedule.stage_split=even"),
        Case(
            f"{_MONOLITHIC} {keys_of(backbone='tp=2 pp=2')} parallel.schedule.overlap=true",
            conditions={"symmetric": True, "nodes": (0, 0, 0, 1)},
        ),
        Case(keys_of(backbone="tp=2 sharding=full", vision="tp=4"), "one_row", "tied"),
        Case(f"{_SPLIT_AND_SHARDED} train.precision=bf16", model="tied"),
        Case(
            f"{_SPLIT_AND_SHARDED} {EPOCH} train.lr=0.01 train.optimizer=adamw",
            "epoch",
        ),
        Case(
            f"{_WOVEN} {keys_of(backbone='tp=2 pp=2')}",
            model="deep",
            conditions={"performs": ["in gaps", "for the weights"]},
        ),
    ],
    6: [Case(keys_of(backbone="tp=6 sequence_parallel=false", vision="tp=2"), model="odd")],
    8: [ComposedCase(f"{keys_of(backbone='tp=2 pp=2 sharding=full')} {SMALL}")],
}


class FamilyCase(Case):
    """Its model is one of the `released` fixture's."""


class Medium(NamedTuple):
    encoder: str
    data: str


def medium_of(family):
    """A family's encoder, and the data that uses it."""
    return Medium("audio", "heard") if family == "qwen2_audio" else Medium("vision", "seen")


def family_rows(ranks):
    """Every released family under `auto` and `disttrain`: on 2 ranks with `tp` or `pp`, on more with both."""
    rows = []
    for name in FAMILIES:
        encoder, data = medium_of(name)
        auto, apart = "parallel.strategy=auto parallel.schedule.overlap=false", "parallel.strategy=disttrain"
        lora = f"model.lora.parts=[backbone,{encoder}] model.lora.rank=2"
        lora += " model.lora.also_train=[vision_projector]" * (name not in ("qwen2_audio", "llava_onevision"))
        choices = {
            2: [(auto, "pp=2", ""), ("parallel.strategy=orchmllm", "tp=2", "tp=2")],
            4: [
                (auto, "tp=2 pp=2", ""),
                (f"{auto} {lora}", "tp=2 pp=2 recompute=selective", "tp=2 recompute=selective"),
                (f"{_MONOLITHIC} model.freeze=[{encoder}]", "pp=2 virtual_stages=2 sharding=full", ""),
                ("parallel.strategy=orchmllm", "sharding=full recompute=full", "tp=2 sharding=full"),
            ],
            8: [
                (apart, "dp=1 tp=2 pp=2", "dp=1 tp=2 pp=2"),
                (apart, "dp=1 tp=2 pp=2 sequence_parallel=false", "dp=1 tp=2 pp=2 sequence_parallel=false"),
            ],
        }
        for keys, backbone, tower in choices[ranks]:
            layout = keys_of(backbone=backbone, **{encoder: tower})
            rows.append(FamilyCase(f"{keys} {layout} {SMALL} parallel.schedule.stage_split=even", data, name))
    return rows


def woven_sample(ranks, count):
    rng = random.Random(ranks)
    return [_case(rng, ranks, ("optimus", "auto")[index % 2]) for index in range(count)]


def sample(ranks, count):
    rng = random.Random(ranks)
    return [_case(rng, ranks, _STRATEGIES[index % len(_STRATEGIES)]) for index in range(count)]


def _case(rng, ranks, strategy):
    native = rng.random() < 0.25 or (strategy == "disttrain" and ranks < 4)
    others = ["vision"] if native else ["vision", "audio", "image_generator"]
    woven = strategy in ("optimus", "auto")
    lay_out = (
        _nested if woven else {"monolithic": _shared, "disttrain": _separate, "orchmllm": _covering}[strategy]
    )
    layouts = lay_out(rng, ranks, others)
    keys = [f"parallel.strategy={strategy}"]
    for phase in ("backbone", *others):
        layout = layouts.get(phase, {}) | {
            "recompute": rng.choice(["none", "none", "selective", "full"]),
            "sharding": "optimizer" if woven else rng.choice(["optimizer", "optimizer", "full"]),
            "sequence_parallel": rng.choice(["true", "true", "false"]),
        }
        keys += [f"parallel.layout.{phase}.{key}={value}" for key, value in layout.items()]
    parts = ["vision", "vision_projector", "backbone"] if native else PIECES + PROJECTORS
    frozen = rng.sample(parts, rng.choice([0, 0, *range(len(parts))]))
    keys += [
        f"model.freeze=[{','.join(frozen)}]",
        f"parallel.microbatch_tokens={rng.choice([1, 40, 80, 1000])}",
        f"parallel.schedule.stage_split={rng.choice(['cost', 'even'])}",
        f"parallel.schedule.overlap={rng.choice(['true', 'false'])}",
        f"train.grad_clip={rng.choice(['null', 0.2])}",
    ]
    if woven:
        keys += [f"parallel.schedule.bubbles={rng.choice(['none', 'coarse', *['fine'] * 6])}"]
    elif strategy != "orchmllm":
        keys += [f"parallel.schedule.reorder={rng.choice(['[]', '[intra]', '[inter]', '[intra,inter]'])}"]
    data = rng.choice(["mixed", "mixed", "mixed", "bad_rows", "one_row", "epoch"])
    # A clipped step needs a larger rate to stand out from the weights' rounding.
    # An epoch needs a stable one, or each step multiplies the rounding of the step before.
    keys += ["train.global_batch=3 train.lr=0.2" if data == "epoch" else "train.lr=65536"]
    if native:
        return Case(" ".join(keys), data, rng.choice(["deep", "deep_tied"]))
    return ComposedCase(" ".join(keys), data, rng.choice(_PIECES))


def _backbone(rng, tp, pp):
    return {"tp": tp, "pp": pp, "virtual_stages": rng.choice([1, 2]) if pp == 2 else 1}


def _shared(rng, ranks, others):
    degrees = [(tp, pp) for tp in (1, 2, 4) for pp in (1, 2, 3, 4) if ranks % (tp * pp) == 0 and tp * pp > 1]
    return {"backbone": _backbone(rng, *rng.choice(degrees))}


def _nested(rng, ranks, others):
    layouts = _shared(rng, ranks, others)
    degrees = {
        axis: rng.choice([1, 1, 2]) if layouts["backbone"][axis] % 2 == 0 else 1 for axis in ("tp", "pp")
    }
    return layouts | {name: degrees for name in others if name != "image_generator"}


def _covering(rng, ranks, others):
    widths = {"backbone": (1, 2, 4), "vision": (1, 2), "audio": (1, 2), "image_generator": (1,)}
    return {
        name: {"tp": rng.choice([tp for tp in widths[name] if ranks % tp == 0])}
        for name in ("backbone", *others)
    }


def _separate(rng, ranks, others):
    while True:
        layouts = {"backbone": _backbone(rng, rng.choice([1, 1, 2, 2, 4]), rng.randint(1, 4))}
        for phase in others:
            most = 1 if phase == "image_generator" else 2
            layouts[phase] = {"tp": rng.randint(1, most), "pp": rng.randint(1, most)}
        layouts = {phase: {"dp": rng.choice([1, 1, 2, 2, 3]), **layout} for phase, layout in layouts.items()}
        # One device may be left over.
        if ranks - 1 <= sum(each["dp"] * each["tp"] * each["pp"] for each in layouts.values()) <= ranks:
            return layouts
