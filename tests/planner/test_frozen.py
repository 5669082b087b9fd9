"""Costs and memory follow what is frozen."""

import pytest

from plait.core.phases import Cost
from plait.models.registry import open_model
from plait.planner.build import make_plan
from tests.support.cases import ComposedCase, training_only
from tests.support.clusters import cores

DEVICES = cores(1, 2**30 + 2**22)


@pytest.fixture(scope="module")
def phases(omni):
    sizes = open_model(ComposedCase().recipe(omni, omni).model).sizes

    def plan(overrides):
        return make_plan(
            ComposedCase(f"parallel.microbatch_tokens=1 {overrides}").recipe(omni, omni), sizes, DEVICES
        )

    return lambda overrides="": plan(overrides).phases


@pytest.mark.parametrize(
    ("learner", "differentiated"),
    [
        ("vision", ["vision", "backbone", "image_generator"]),
        ("audio_projector", ["audio", "backbone", "image_generator"]),
        ("backbone", ["backbone", "image_generator"]),
        ("image_generator_projector", ["image_generator"]),
    ],
)
def test_a_backward_pass_costs_only_from_the_first_part_that_learns(phases, learner, differentiated):
    chosen, whole = phases(training_only(learner)), phases()
    assert [name for name, phase in chosen.items() if phase.backward != Cost()] == differentiated
    assert all(chosen[name].forward == whole[name].forward for name in whole)
    assert chosen["image_generator"].backward.linear < 0.6 * whole["image_generator"].backward.linear


def test_frozen_parts_leave_room_for_activations(phases):
    whole = phases()["vision"].held_tokens
    assert (
        phases("model.freeze=[backbone,image_generator] model.train_new=[]")["vision"].held_tokens
        > 1.1 * whole
    )
    assert phases("model.freeze=[vision]")["vision"].held_tokens > 3 * whole


def test_new_tokens_cost_a_frozen_backbone_only_a_backward_pass_without_weight_gradients(omni):
    def backbone(overrides):
        recipe = ComposedCase(f"parallel.microbatch_tokens=1 {overrides}").recipe(omni, omni)
        return make_plan(recipe, open_model(recipe.model).sizes, DEVICES).backbone

    tokens = backbone(f"{training_only()} model.train_new=[tokens]")
    assert tokens.backward == backbone(training_only("vision_projector")).backward != Cost()
    assert tokens.parameters_on(0, trainable=True)["backbone"] < 0.1 * tokens.parameters_on(0)["backbone"]


def test_sizes_count_the_models_parameters(omni):
    source = open_model(ComposedCase().recipe(omni, omni).model)
    for name, child in source.lazy_model().filled().named_children():
        stored = sum(parameter.numel() for parameter in child.parameters())
        assert source.sizes[name].parameters == pytest.approx(stored, rel=0.01), name
