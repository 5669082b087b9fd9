"""The FLOPs behind `mfu`, against PyTorch's own count for the unmodified model."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoProcessor

from plait.core.shapes import BatchShape
from plait.cost.flops import step_flops
from plait.data.dataset import open_dataset
from plait.data.samples import SampleReader
from plait.models.registry import open_model
from plait.planner.build import make_plan
from tests.support import reference
from tests.support.cases import Case
from tests.support.clusters import cores
from tests.support.tiny import read_lines


@pytest.mark.parametrize(
    "frozen", ["", "vision", "vision,vision_projector", "vision,backbone", "vision_projector,backbone"]
)
def test_flops_equal_pytorchs_count(tiny, frozen):
    recipe = Case(f"model.freeze=[{frozen}] parallel.microbatch_tokens=99", data="two_rows").recipe(
        tiny, tiny / "unused"
    )
    pretrained = open_model(recipe.model)
    plan = make_plan(recipe, pretrained.sizes, cores(1))
    reader = SampleReader(open_dataset(recipe.data.sources, recipe.data), pretrained.preprocessor(), 8192)
    batch = BatchShape.of([reader.samples(row)[0].shape for row in range(2)])

    model = pretrained.lazy_model().filled()
    model.set_attn_implementation("eager")
    for name, weight in model.named_parameters():
        weight.requires_grad_(reference.part_of(name) not in recipe.model.freeze)
    unused = 0
    with FlopCounterMode(display=False) as counter:
        for row in read_lines(recipe.data.path):
            inputs = reference.encode(AutoProcessor.from_pretrained(tiny / "untied"), row, tiny)
            supervised = torch.nonzero(inputs.pop("labels")[0] != -100).flatten() - 1
            logits = model(**inputs, logits_to_keep=supervised).logits
            if logits.requires_grad:
                logits.sum().backward()
            # Eager attention also computes the half that the causal mask hides: 2 layers, 32 wide.
            tokens = inputs["input_ids"].numel()
            unused += 2 * 2 * 32 * tokens**2 * (3 if logits.requires_grad else 1)
            # The stock model runs its last MLP on positions that nothing reads.
            passes = 1 + logits.requires_grad + ("backbone" not in recipe.model.freeze)
            unused += 2 * 3 * 32 * 48 * (tokens - len(supervised)) * passes
    assert step_flops(batch, plan) == pytest.approx(counter.get_total_flops() - unused, rel=1e-3)
