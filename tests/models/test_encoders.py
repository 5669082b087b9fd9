"""What every encoder promises, whatever its architecture."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from plait.cost.flops import backward_flops, forward_flops
from plait.models.encoders import open_encoder
from plait.parallel.accumulating_layers import MatrixGradients, accumulate_in_place
from tests.support.models.backbones import item_inputs
from tests.support.models.encoders import AUDIO_KINDS, KINDS, described, items_of, noise, opened, save_encoder

PICTURES = [(16, 16), (50, 31), (1, 1), (3000, 3), (9, 70), (50, 31)]
CLIPS = [5000, 1, 16_000, 37_123, 700]
REAL = [
    ("siglip", "google/siglip-base-patch16-224"),
    ("vit", "google/vit-base-patch16-224"),
    ("dinov2", "facebook/dinov2-small"),
    ("whisper", "openai/whisper-tiny"),
    ("wav2vec2", "facebook/wav2vec2-base-960h"),
]


@pytest.fixture(scope="module", params=KINDS)
def checkpoint(request, tmp_path_factory):
    return request.param, save_encoder(request.param, tmp_path_factory.mktemp(request.param))


def extents(kind):
    return CLIPS if kind in AUDIO_KINDS else PICTURES


def inputs_of(encoder, sizes):
    return item_inputs(items_of(encoder, sizes), [each for size in sizes for each in encoder.measure(size)])


def assert_part_equals_rows(encoder, plain, fast, sizes):
    items = items_of(encoder, sizes)
    expected = torch.cat([encoder.features(plain, item) for item in items])
    direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    expected.backward(direction)

    part = encoder.part(fast)
    accumulate_in_place(part.modules, MatrixGradients())
    for parameter in fast.parameters():
        parameter.grad = torch.zeros_like(parameter)
    hidden = part(inputs_of(encoder, sizes))
    hidden.backward(direction)

    assert hidden.shape == expected.shape
    assert (hidden - expected).norm() <= 1e-4 * expected.norm()
    wanted = {name: tensor.grad for name, tensor in plain.named_parameters() if tensor.grad is not None}
    # Key biases have a true gradient of zero.
    floor = 1e-3 * max(gradient.norm() for gradient in wanted.values())
    for name, parameter in fast.named_parameters():
        assert any(parameter is fixed for fixed in part.fixed) == (name not in wanted), name
        gradient = wanted.get(name, torch.zeros_like(parameter))
        assert (parameter.grad - gradient).norm() <= 1e-4 * max(gradient.norm(), floor), name


def flop_counter():
    """It cannot see inside packed attention, whose products follow from the lengths that it is given."""

    def forward(query, key, value, cu_seqlens, *_, **__):
        return 4 * query[0].numel() * int(cu_seqlens.diff().square().sum())

    def backward(gradient, output, lse, *arguments, **_):
        return 2 * forward(*arguments)

    forward._get_raw = backward._get_raw = True
    formulas = {torch.ops.plait.attention: forward, torch.ops.plait.attention_backward: backward}
    return FlopCounterMode(display=False, custom_mapping=formulas)


def assert_size_counts_flops(encoder, module, extent):
    size, part = encoder.size(), encoder.part(module)
    assert size.parameters == sum(parameter.numel() for parameter in module.parameters())
    inputs, tokens = inputs_of(encoder, [extent]), np.array(encoder.measure(extent))[:, 0]
    # The counter sees attention only as plain products.
    with sdpa_kernel(SDPBackend.MATH), flop_counter() as forward:
        hidden = part(inputs)
    with flop_counter() as backward:
        hidden.sum().backward()
    claims = forward_flops(size), backward_flops(size, trainable=True, upstream_trainable=False)
    # In the backward pass it counts a grouped convolution as if it had no groups.
    grouped = any(getattr(layer, "groups", 1) > 1 for layer in module.modules())
    for flops, counter in [*zip(claims, (forward, backward), strict=True)][: 1 if grouped else 2]:
        claimed = flops.linear * tokens.sum() + flops.quadratic * (tokens**2).sum()
        assert claimed == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.mark.parametrize("merge", [1, 2, 3])
def test_the_part_equals_the_stock_model_in_rows_and_gradients(checkpoint, merge):
    encoder, origin = opened(*checkpoint, merge=merge)
    plain, fast = (encoder.lazy_model(origin).filled().train().requires_grad_() for _ in range(2))
    assert_part_equals_rows(encoder, plain, fast, extents(checkpoint[0]))


def test_an_unpadded_whisper_part_equals_its_rows(tmp_path):
    encoder, origin = opened("whisper", save_encoder("whisper", tmp_path), pad=False, merge=3)
    plain, fast = (encoder.lazy_model(origin).filled().train().requires_grad_() for _ in range(2))
    assert_part_equals_rows(encoder, plain, fast, CLIPS)


def test_an_item_does_not_see_its_neighbours(checkpoint):
    encoder, origin = opened(*checkpoint)
    part, sizes = encoder.part(encoder.lazy_model(origin).filled()), extents(checkpoint[0])
    inputs = inputs_of(encoder, sizes)
    before, items, rows = part(inputs), inputs.items, inputs.backbone_tokens
    items[2] = items[2] // 2
    changed = (part(inputs) != before).any(dim=1)
    assert [index for index, own in enumerate(changed.split(rows)) if own.any()] == [2]


@torch.no_grad()
def test_measure_agrees_with_cut_blank_and_the_blocks(checkpoint):
    encoder, origin = opened(*checkpoint)
    part, rng = encoder.part(encoder.lazy_model(origin).filled()), np.random.default_rng(0)
    if audio := checkpoint[0] in AUDIO_KINDS:
        edges = [edge + step for edge in (1, 320, 330, 650, 16_000, 320_000) for step in (-1, 0, 1)]
        sizes = edges + rng.integers(1, 40_000, 20).tolist()
    else:
        sizes = [*PICTURES, (3, 3000), (700, 500), *map(tuple, rng.integers(1, 100, (30, 2)).tolist())]
    for size in sizes:
        for (tokens, rows), payload in zip(encoder.measure(size), encoder.cut(noise(size)), strict=True):
            for array in (payload, encoder.blank(tokens)):
                assert array.dtype == (np.float32 if audio else np.uint8)
                assert array.flags.c_contiguous and array.flags.writeable
                inputs = item_inputs([torch.from_numpy(array)], [(tokens, rows)])
                state = part.stem(inputs)
                assert state.hidden.shape[1] == tokens, size
                hidden = part.head(inputs, state)
                assert hidden.shape == (rows, encoder.feature_width), size
                assert hidden.isfinite().all()


def test_a_spec_is_all_that_is_needed_later(checkpoint):
    spec, origin = described(*checkpoint)
    text = json.dumps(spec)
    assert json.loads(text) == spec
    assert origin.name not in text
    encoder, later = open_encoder(spec), pickle.loads(pickle.dumps(open_encoder(json.loads(text))))
    loaded, built = encoder.lazy_model(origin).filled(), later.build()
    built.load_state_dict(loaded.state_dict())
    sizes = extents(checkpoint[0])[:2]
    for item, same in zip(items_of(encoder, sizes), items_of(later, sizes), strict=True):
        torch.testing.assert_close(later.features(built, same), encoder.features(loaded, item))


def test_the_part_reads_no_values_so_it_never_waits_for_the_device(checkpoint):
    encoder, _ = opened(*checkpoint)
    with torch.device("meta"):
        module = encoder.build()
    assert all(parameter.is_meta for parameter in module.parameters())
    inputs = inputs_of(encoder, extents(checkpoint[0]))
    inputs = inputs.map(torch.Tensor, lambda item: item.to("meta"))
    assert encoder.part(module)(inputs).is_meta


def test_a_frozen_part_in_bf16_builds_no_graph(checkpoint):
    encoder, origin = opened(*checkpoint)
    module, inputs = (
        encoder.lazy_model(origin).filled().train(),
        inputs_of(encoder, extents(checkpoint[0])[:2]),
    )
    expected = torch.cat([encoder.features(module, item) for item in inputs.items])
    hidden = encoder.part(module.requires_grad_(False).bfloat16())(inputs)
    assert hidden.dtype == torch.bfloat16
    assert not hidden.requires_grad
    assert (hidden - expected).norm() < 0.05 * expected.norm()


def test_size_counts_parameters_and_flops(checkpoint):
    encoder, origin = opened(*checkpoint)
    extent = 20_000 if checkpoint[0] in AUDIO_KINDS else (50, 31)
    assert_size_counts_flops(encoder, encoder.lazy_model(origin).filled(), extent)


def test_a_tower_saved_alone_loads_the_same(checkpoint, tmp_path):
    encoder, origin = opened(*checkpoint)
    tower, alone = encoder.lazy_model(origin).filled(), encoder.build()
    alone.load_state_dict(tower.state_dict())
    alone.save_pretrained(tmp_path)
    again, elsewhere = opened(checkpoint[0], tmp_path)
    torch.testing.assert_close(
        again.lazy_model(elsewhere).filled().state_dict(), tower.state_dict(), rtol=0, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), REAL)
def test_real_weights(kind, name):
    encoder, origin = opened(kind, name)
    sizes = {"whisper": [500_000, 1], "wav2vec2": [30_000, 9000, 1]}.get(kind, [(448, 200)])
    # In fp32 the stock wav2vec2's own gradients are 6e-4 from the truth, and the stock ViT's key biases 7e-5.
    dtype = torch.float64 if kind in ("wav2vec2", "vit") else torch.float32
    plain, fast = (encoder.lazy_model(origin).filled().to(dtype) for _ in range(2))
    assert_part_equals_rows(encoder, plain, fast, sizes)
    assert_size_counts_flops(
        encoder, encoder.lazy_model(origin).filled(), 48_000 if kind in AUDIO_KINDS else (99, 99)
    )
