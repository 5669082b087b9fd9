"""The oracle: the unmodified model's own forward pass, one sample at a time, in one process."""

import json
from copy import copy, deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, Qwen2AudioForConditionalGeneration

import plait
from plait.core.parts import PART_NAMES
from plait.inference.loading import Preparer
from plait.models.registry import open_model

PREFIXES = {
    "vision_projector": (
        *("model.connector.", "model.multi_modal_projector.", "model.image_newline"),
        *("model.visual.merger.", "model.visual.deepstack"),
    ),
    "vision": ("model.vision_model.", "model.vision_tower.", "model.visual."),
    "audio": ("model.audio_tower.",),
}


def part_of(name):
    if (child := name.partition(".")[0]) in PART_NAMES:
        return child
    return next((part for part, prefix in PREFIXES.items() if name.startswith(prefix)), "backbone")


def encode(processor, row, media_root):
    """The model's arguments for a row of `messages`, or None if it is not fit to train on."""
    try:
        images = [Image.open(media_root / name).convert("RGB") for name in row.get("images", [])]
    except OSError:
        return None
    turns = [{"role": turn["role"], "content": _parts(turn["content"])} for turn in row["messages"]]
    if not turns:
        return None

    def run(turns, **options):
        text = processor.apply_chat_template(turns, **options)
        return processor(text=text, images=images[: text.count("<image>")] or None, return_tensors="pt")

    inputs = run(turns)
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    for index, turn in enumerate(turns):
        if turn["role"] == "assistant":
            start = run(turns[:index], add_generation_prompt=True)["input_ids"].shape[1]
            end = run(turns[: index + 1])["input_ids"].shape[1] - 1  # A newline follows the end token.
            inputs["labels"][0, start:end] = inputs["input_ids"][0, start:end]
    return inputs


def _parts(text):
    parts = [
        part
        for piece in text.split("<image>")
        for part in ({"type": "image"}, {"type": "text", "text": piece})
    ]
    return [part for part in parts[1:] if part.get("text") != ""]


def mean_loss(model, samples):
    counts = [int((sample["labels"] != -100).sum()) for sample in samples]
    return sum(model(**sample).loss * count for sample, count in zip(samples, counts, strict=True)) / sum(
        counts
    )


class Native:
    """Through the model's own processor, with none of plait's data path."""

    def __init__(self, recipe):
        name = recipe.model.pretrained
        self.model = AutoModelForImageTextToText.from_pretrained(name, attn_implementation="eager")
        self.processor, self.root = (
            AutoProcessor.from_pretrained(name, **recipe.model.processor),
            recipe.data.path.parent,
        )

    def encode(self, row, step, index):
        return encode(self.processor, row, self.root)

    def losses(self, samples):
        return {"loss": mean_loss(self.model, samples)}


class Composed:
    def __init__(self, recipe):
        source, self.seed = open_model(replace(recipe.model, lora=None, freeze=())), recipe.train.seed
        self.new_tokens = source.new_tokens if source.has_tokens_to_learn else None
        self.model, self.prepare, self.root = (
            source.lazy_model(self.seed).filled(),
            Preparer(source),
            recipe.data.sources[0].path.parent,
        )

    def encode(self, row, step, index):
        try:
            inputs = self.prepare(row, self.root)
        except plait.PlaitError:
            return None
        keys = ([self.seed, step, index, place] for place in range(len(inputs.get("target_images", ()))))
        seeds = [int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]) for key in keys]
        return inputs | {"noise_seeds": seeds}

    def losses(self, samples):
        outputs = [self.model(**sample) for sample in samples]
        tokens = [int((sample["labels"] != -100).sum()) for sample in samples]
        images = [len(sample["noise_seeds"]) for sample in samples]
        text = sum(output.text_loss * count for output, count in zip(outputs, tokens, strict=True)) / sum(
            tokens
        )
        if not any(images):
            return {"loss": text, "text_loss": text, "generator_loss": None}
        drawn = [
            output.generator_loss * count for output, count in zip(outputs, images, strict=True) if count
        ]
        generator = sum(drawn) / sum(images)
        weight = self.model.config.pieces["image_generator"]["settings"]["loss_weight"]
        return {"loss": text + weight * generator, "text_loss": text, "generator_loss": generator}


class Released:
    """The unmodified class. Its inputs are plait's, which test_families.py holds to the processor's."""

    def __init__(self, recipe):
        self.model = _load(Path(recipe.model.pretrained), attn_implementation="eager")
        self.prepare, self.root = (
            Preparer(open_model(replace(recipe.model, lora=None))),
            recipe.data.path.parent,
        )

    def encode(self, row, step, index):
        try:
            return self.prepare(row, self.root)
        except plait.PlaitError:
            return None

    def losses(self, samples):
        return {"loss": mean_loss(self.model, samples)}


def oracle_of(recipe):
    if recipe.model.backbone:
        return Composed(recipe)
    return (Native if _model_type(Path(recipe.model.pretrained)) == "idefics3" else Released)(recipe)


@torch.no_grad()
def validation_loss(oracle, file):
    """Over all rows at once, each with the noise of a first step."""
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    encoded = [oracle.encode(row, 0, index) for index, row in enumerate(rows)]
    return oracle.losses([sample for sample in encoded if sample is not None])["loss"].item()


def _backward(oracle, samples):
    losses = oracle.losses(samples)
    if losses["loss"].requires_grad:
        losses["loss"].backward()
    return losses


def _backward_in_bf16(oracle, samples):
    """Runs a bf16 copy of the model, and hands its gradients to the fp32 weights."""
    rounded = copy(oracle)
    rounded.model = deepcopy(oracle.model)
    if not isinstance(oracle, Composed):
        # transformers' default. A fused kernel leaves more noise in a key bias, whose true gradient is zero.
        rounded.model.set_attn_implementation("sdpa")
    # Buffers stay in fp32, as when transformers loads a model in bf16.
    for weight in rounded.model.parameters():
        weight.data = weight.data.bfloat16()
    losses = _backward(rounded, samples)
    for master, weight in zip(oracle.model.parameters(), rounded.model.parameters(), strict=True):
        master.grad = None if weight.grad is None else weight.grad.float()
    return losses


def train(recipe, *, bf16=False):
    """Weights before and after an epoch in file order at a constant rate, and each step's loss and norm."""
    settings, oracle = recipe.train, oracle_of(recipe)
    model = oracle.model
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    if recipe.model.lora:
        adapt(model, recipe)
    matrices = _with_new_rows(oracle, recipe)
    groups = [
        {
            "params": [weight],
            "lr": settings.peak_lr(part_of(name)),
            "weight_decay": settings.weight_decay * (weight.ndim > 1),
        }
        for name, weight in model.named_parameters()
        if weight.requires_grad_(_learns(name, recipe) or weight in matrices).requires_grad
    ]
    optimizer = (
        torch.optim.SGD(groups)
        if settings.optimizer == "sgd"
        else torch.optim.AdamW(groups, betas=settings.betas)
    )
    rows = [json.loads(line) for line in recipe.data.path.read_text().splitlines()]
    steps = []
    for start in range(0, len(rows), settings.global_batch):
        batch = enumerate(rows[start:][: settings.global_batch], start)
        encoded = [oracle.encode(row, len(steps), index) for index, row in batch]
        samples = [sample for sample in encoded if sample is not None]
        steps.append({"samples": len(samples), "loss": None, "grad_norm": None})
        if samples:
            losses = (_backward_in_bf16 if bf16 else _backward)(oracle, samples)
            for weight, (is_old, _) in matrices.items():
                weight.grad[is_old] = 0
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.grad_clip or float("inf"))
            optimizer.step()
            optimizer.zero_grad()
            for weight, (is_old, first) in matrices.items():
                weight.data[is_old] = first[is_old]
            steps[-1] |= {key: value if value is None else value.item() for key, value in losses.items()}
            steps[-1]["grad_norm"] = norm.item()
        steps[-1]["backbone_tokens"] = sum(sample["input_ids"].numel() for sample in samples)
        steps[-1]["supervised_tokens"] = sum(int((sample["labels"] != -100).sum()) for sample in samples)
        due = len(steps) % settings.validate_every == 0 or start + settings.global_batch >= len(rows)
        if recipe.data.validation and due:
            steps[-1]["val_loss"] = validation_loss(oracle, recipe.data.validation)
    if recipe.model.lora:
        merge(model)
    return before, {name: weight.detach() for name, weight in model.named_parameters()}, steps


def _with_new_rows(oracle, recipe):
    """The frozen matrices whose new tokens learn, each with a mask of its old rows and its first values."""
    new, wanted = getattr(oracle, "new_tokens", None), recipe.model.train_new
    if (
        not new
        or _learns("backbone.lm_head.weight", recipe)
        or (wanted is not None and "tokens" not in wanted)
    ):
        return {}
    backbone = oracle.model.backbone
    is_old = torch.tensor([token not in new for token in range(len(backbone.lm_head.weight))])
    matrices = {backbone.lm_head.weight, backbone.model.embed_tokens.weight}
    return {weight: (is_old, weight.detach().clone()) for weight in matrices}


def adapt(model, recipe):
    """With peft's own layers, and only the first values taken from plait."""
    import peft

    source, lora = open_model(recipe.model), recipe.model.lora
    targets = list(source.config().target_modules)
    assert {part_of(name) for name in targets} == set(lora.parts)
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets), model
    )
    first = source.lazy_model(recipe.train.seed).module.state_dict()
    model.load_state_dict({name: first[name] for name in first if "lora_A" in name}, strict=False)
    for weight in learning:
        weight.requires_grad_()


def merge(model):
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "lora_A"):
            layer.merge()
            model.set_submodule(name, layer.base_layer)


def _learns(name, recipe):
    if recipe.model.lora and part_of(name) in recipe.model.lora.parts:
        return "lora_" in name
    # Whisper's positions are a table of sinusoids.
    return part_of(name) not in recipe.model.frozen_base and not name.endswith(".embed_positions.weight")


def _model_type(folder):
    return json.loads((folder / "config.json").read_text())["model_type"]


def _load(folder, **options):
    if (kind := _model_type(folder)) == "plait_composed":
        return plait.load(folder)
    loader = Qwen2AudioForConditionalGeneration if kind == "qwen2_audio" else AutoModelForImageTextToText
    return loader.from_pretrained(folder, **options)


def exported_weights(folder, names):
    """Building a model takes as long as training it, so it is loaded only if that would rename tensors."""
    stored = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
    if _model_type(folder) == "plait_composed" and stored.keys() == names:
        return stored
    return dict(_load(folder).named_parameters())


def worst_error(before, expected, folder, skip=(), rounded=False):
    """The largest of an export's `errors`, and the tensor's name."""
    found = errors(before, expected, exported_weights(folder, expected.keys()), rounded)
    return max((error, name) for name, error in found.items() if not name.endswith(skip))


def errors(before, expected, trained, rounded=False):
    """The error in each tensor's change, relative to that change.

    Without rotation a key bias has a true gradient of zero, so a thousandth of the largest change stands in.
    Small steps leave weights `rounded` to one or the other of two neighbouring floats, which is no error.
    """
    assert trained.keys() == expected.keys()
    changes = {name: float((expected[name] - before[name]).norm()) for name in expected}
    for name in expected:
        if changes[name] == 0 and not name.endswith("k_proj.bias"):
            assert torch.equal(trained[name], before[name]), f"{name} should not have changed"
    if rounded:
        trained = {name: torch.nextafter(weight.detach(), expected[name]) for name, weight in trained.items()}
    floor = 1e-3 * max(changes.values()) or 1.0
    scales = {
        name: max(floor, size) if name.endswith("k_proj.bias") or not size else size
        for name, size in changes.items()
    }
    return {name: float((trained[name].detach() - expected[name]).norm()) / scales[name] for name in expected}
