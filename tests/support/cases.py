"""The table of runs that must equal one process's, and the comparison."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations

import pytest

from plait.recipe import load_recipe
from tests.support import omni, reference
from tests.support.tiny import read_lines, recipe


@dataclass
class Case:
    overrides: str = ""
    data: str = "mixed"
    model: str = "untied"
    conditions: dict = field(default_factory=dict)

    def recipe(self, folder, output, *more):
        settings = recipe(folder, output, self.data) | {"model": self.model_section(folder)}
        if "pp=" not in self.overrides:
            settings["parallel"]["strategy"] = "orchmllm"
        return load_recipe(settings, [*self.overrides.split(), *more])

    def model_section(self, folder):
        return {"pretrained": str(folder / self.model)}


@dataclass
class ComposedCase(Case):
    model: dict = field(default_factory=dict)
    """Its pieces, where they are not `omni.model`'s own."""

    def model_section(self, folder):
        return omni.model(folder, **self.model)


SMALL = "parallel.microbatch_tokens=40"
EPOCH = "train.global_batch=3 train.weight_decay=0.1 train.grad_clip=1.0"
STAGGERED = f"{SMALL} {EPOCH} parallel.strategy=auto train.lr=0.5 model.freeze=[vision,vision_projector]"

CASES = {
    "balanced": Case(),
    "dealt in turn": Case("parallel.strategy=monolithic"),
    "balanced jointly": Case(f"{SMALL} parallel.strategy=auto"),
    "one sample, jointly": Case("parallel.strategy=auto", data="one_row", conditions={"held_tokens": 40}),
    "staggered buckets": Case(STAGGERED, data="epoch", conditions={"staggered": True}),
    "staggered buckets, tied and recomputed": Case(
        f"{STAGGERED} parallel.layout.backbone.recompute=full",
        data="epoch",
        model="tied",
        conditions={"staggered": True},
    ),
    "as the planner chooses": Case("parallel.strategy=auto", conditions={"searched": True}),
    "tied embeddings": Case(model="tied"),
    "clipping": Case("train.grad_clip=0.05", model="tied"),
    "a rank with no image": Case("model.processor.do_image_splitting=false", data="one_image"),
    "a rank with no image, dealt": Case("parallel.strategy=monolithic", data="one_image"),
    "a step with no image": Case(data="no_image"),
    "two samples": Case(data="two_rows"),
    "one sample": Case(data="one_row"),
    "one sample, dealt": Case("parallel.strategy=monolithic", data="one_row"),
    "small microbatches": Case(SMALL),
    "small microbatches, dealt": Case(f"{SMALL} parallel.strategy=monolithic"),
    "recomputed encoder": Case(SMALL, conditions={"held_tokens": 40}),
    "joined encoder passes": Case(SMALL, conditions={"held_tokens": 200, "joined_tokens": 160}),
    "two nodes": Case(conditions={"nodes": (0, 1, 0, 1)}),
    "only vision balanced": Case("parallel.schedule.balance=[vision] parallel.schedule.nodewise=false"),
    "only backbone balanced": Case(
        "parallel.schedule.balance=[backbone] parallel.schedule.local_search=false"
    ),
    "packed costs": Case("parallel.schedule.cost_model=packed parallel.schedule.lookahead=0"),
    "padded costs": Case("parallel.schedule.cost_model=padded"),
    "convolution costs": Case("parallel.schedule.cost_model=convolution"),
    "frozen vision": Case("model.freeze=[vision]"),
    "frozen projector": Case("model.freeze=[vision_projector]"),
    "only the backbone learns": Case("model.freeze=[vision,vision_projector]"),
    "only the projector learns": Case(f"{SMALL} model.freeze=[vision,backbone]", model="tied"),
    "nothing to learn": Case("model.freeze=[backbone]", data="no_image"),
    "a rate per part": Case("train.lr.vision=256 train.lr.vision_projector=512"),
    "bad rows": Case("data.workers=1", data="bad_rows"),
    "an epoch of sgd": Case(f"{EPOCH} train.lr=0.5", data="epoch"),
    "an epoch of adamw": Case(f"{EPOCH} train.lr=0.01 train.optimizer=adamw", data="epoch", model="tied"),
}

PIECES = ("vision", "audio", "backbone", "image_generator")
PROJECTORS = ("vision_projector", "audio_projector", "image_generator_projector")


def _freezing(*parts):
    return f"model.freeze=[{','.join(parts)}]"


def training_only(*parts):
    frozen = _freezing(*(part for part in PIECES + PROJECTORS if part not in parts))
    return f"{frozen} model.train_new=[]"


COMPOSED_CASES = {
    **{
        f"frozen: {', '.join(frozen) or 'nothing'}": ComposedCase(_freezing(*frozen))
        for count in range(len(PIECES) + 1)
        for frozen in combinations(PIECES, count)
    },
    **{f"only {part} learns": ComposedCase(training_only(part)) for part in PIECES + PROJECTORS},
    "only audio learns, in small microbatches": ComposedCase(f"{SMALL} {training_only('audio_projector')}"),
    "dealt in turn": ComposedCase("parallel.strategy=monolithic"),
    "only backbone balanced": ComposedCase("parallel.schedule.balance=[backbone]"),
    "balanced jointly": ComposedCase("parallel.strategy=auto", data="one_row"),
    "as the planner chooses": ComposedCase("parallel.strategy=auto", conditions={"searched": True}),
    "planned with frozen parts": ComposedCase(
        f"parallel.strategy=optimus {training_only('audio_projector')}", conditions={"searched": True}
    ),
    "videos": ComposedCase(data="videos"),
    "only generator balanced": ComposedCase("parallel.schedule.balance=[image_generator]"),
    "small microbatches": ComposedCase(f"{SMALL} train.seed=7"),
    "all recomputed": ComposedCase(SMALL, conditions={"held_tokens": 0}),
    "blocks recomputed": ComposedCase(
        "parallel.layout.backbone.recompute=selective parallel.layout.vision.recompute=full "
        "parallel.layout.audio.recompute=selective parallel.layout.image_generator.recompute=full"
    ),
    "two nodes": ComposedCase(conditions={"nodes": (0, 1, 0, 1)}),
    "clipping": ComposedCase("train.grad_clip=0.2"),
    "a rate per part": ComposedCase("train.lr.audio=256 train.lr.image_generator_projector=4096"),
    "ranks that lack every medium": ComposedCase(data="one_of_each"),
    "one sample": ComposedCase(data="one_row"),
    "only drawing": ComposedCase(data="only_drawing"),
    "no drawing": ComposedCase(data="no_drawing"),
    "bad rows": ComposedCase("data.workers=1", data="bad_rows"),
    "an epoch of sgd": ComposedCase(f"{EPOCH} train.lr=0.5", data="epoch"),
    "qwen2, clip, wav2vec2": ComposedCase(model={"backbone": "qwen2", "vision": "clip", "audio": "wav2vec2"}),
    "qwen3, siglip2, velocity": ComposedCase(
        model={"backbone": "qwen3", "vision": "siglip2", "generator": "v_prediction"}
    ),
    "mistral, dinov2": ComposedCase(
        model={"backbone": "mistral", "vision": "dinov2", "audio": "wav2vec2_stable"}
    ),
    "vit, no generator": ComposedCase(model={"vision": "vit", "generator": None}, data="no_drawing"),
    "a generator alone": ComposedCase(model={"vision": None, "audio": None}, data="only_drawing"),
    "a backbone alone": ComposedCase(
        model=dict.fromkeys(("vision", "audio", "generator")), data="one_of_each"
    ),
}


def assert_equals_one_process(recipe, expected):
    """Compares a finished run with `reference.train`'s result."""
    if recipe.train.precision == "bf16":
        assert_as_close_as_stock_bf16([(recipe, expected)])
        return
    before, after, steps = expected
    _assert_same_metrics(recipe, steps, 1e-4)
    skip, tolerance = (), 1e-4
    if recipe.train.optimizer == "adamw":
        # Its weights are no measure of the gradient: it scales the rounding noise in a number near zero,
        # and so in every key bias, up to a whole step. The losses and norms above keep their tolerance.
        skip, tolerance = ("k_proj.bias",), 1e-3
    error, name = reference.worst_error(before, after, recipe.output / "model", skip, rounded=len(steps) > 1)
    assert error < tolerance, name


def assert_as_close_as_stock_bf16(runs):
    """No tensor may be over twice as far from fp32's as the unmodified model's is in bf16.

    `runs` holds recipes with what `reference.train` gives for them. A tensor's errors are summed over them.
    """
    stock, ours = Counter(), Counter()
    for run, (before, after, steps) in runs:
        _assert_same_metrics(run, steps, 1e-2)
        errors_of = partial(reference.errors, before, after, rounded=len(steps) > 1)
        stock.update(errors_of(reference.train(run, bf16=True)[1]))
        ours.update(errors_of(reference.exported_weights(run.output / "model", after.keys())))
    too_far = {name: (error, stock[name]) for name, error in ours.items() if error > 2 * stock[name]}
    assert not too_far


def _assert_same_metrics(recipe, steps, tolerance):
    metrics = read_lines(recipe.output / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, len(steps) + 1))
    for line, step in zip(metrics, steps, strict=True):
        for key, value in step.items():
            assert line[key] == (
                pytest.approx(value, rel=tolerance) if isinstance(value, float) else value
            ), key


def slow_but_for(names, *quick):
    """Parameters of which only those named run in `make test`."""
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]


def rows_by_ranks(table):
    """The ranks and the name of each case. Those on more than two ranks are slow."""
    return [
        pytest.param(ranks, name, marks=[pytest.mark.slow] * (ranks > 2))
        for ranks in table
        for name in table[ranks]
    ]
