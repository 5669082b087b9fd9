"""The generator against diffusers' own pipeline, and against the formulas of its loss."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from plait.core.errors import PlaitError
from plait.cost.flops import backward_flops, forward_flops
from plait.models.diffusion import Diffusion, describe_diffusion
from plait.models.weights.hub import Origin
from plait.models.weights.pipeline_files import diffusers
from tests.support.models.encoders import noise


def opened(folder, **settings):
    origin = Origin("model.generators.image", str(folder))
    spec = describe_diffusion(origin)
    spec["settings"] |= {"queries": 3, **settings}
    diffusion = Diffusion(spec)
    return diffusion, diffusion.lazy_model(origin).filled()


def pipeline(folder):
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    return diffusers().StableDiffusionPipeline.from_pretrained(folder, **absent)


@pytest.mark.parametrize("target", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("dropout", [0.0, 1.0])
def test_the_loss_is_the_denoising_error(omni, target, dropout):
    (diffusion, module), stock = opened(omni / target, condition_dropout=dropout), pipeline(omni / target)
    conditions, unconditional = torch.randn(2, 3, 16), torch.randn(16)
    images = [torch.from_numpy(diffusion.cut(noise((20, 9), seed))[0]) for seed in range(2)]
    losses = diffusion.losses(module, conditions.flatten(0, 1), unconditional, images, [11, 12])
    for loss, condition, image, seed in zip(losses, conditions, images, [11, 12], strict=True):
        rng = np.random.default_rng(seed)
        timestep, _ = int(rng.integers(1000)), rng.random()
        jitter, added = torch.from_numpy(rng.standard_normal((2, 4, 4, 4), dtype=np.float32))
        posterior = stock.vae.encode(stock.image_processor.normalize(image[None] / 255)).latent_dist
        latents = (posterior.mean + jitter * posterior.std) * stock.vae.config.scaling_factor
        signal = stock.scheduler.alphas_cumprod[timestep]
        noisy = signal.sqrt() * latents + (1 - signal).sqrt() * added
        wanted = added if target == "epsilon" else signal.sqrt() * added - (1 - signal).sqrt() * latents
        predicted = stock.unet(noisy, timestep, (unconditional.expand(3, 16) if dropout else condition)[None])
        torch.testing.assert_close(loss, (predicted.sample - wanted).square().mean())


@pytest.mark.parametrize("target", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("steps", [1, 5, 8])
def test_sampling_equals_the_pipelines(omni, target, steps):
    (diffusion, module), stock = opened(omni / "v_prediction"), pipeline(omni / "v_prediction")
    diffusion.spec["scheduler"] |= (schedule := {"prediction_type": target, "beta_schedule": "scaled_linear"})
    stock.scheduler = diffusers().DDIMScheduler(
        timestep_spacing="trailing", clip_sample=False, steps_offset=1, **schedule
    )
    conditions, unconditional = torch.randn(1, 3, 16), torch.randn(16)
    with torch.no_grad():
        (drawn,) = diffusion.sample(module, conditions, unconditional, steps=steps, guidance=2.5, seed=4)
    (expected,) = stock(
        prompt_embeds=conditions,
        negative_prompt_embeds=unconditional.expand(1, 3, 16),
        latents=torch.from_numpy(np.random.default_rng(4).standard_normal((1, 4, 4, 4))).float(),
        num_inference_steps=steps,
        guidance_scale=2.5,
    ).images
    np.testing.assert_allclose(np.array(drawn, int), np.array(expected, int), atol=1)


@pytest.mark.parametrize("trainable", [True, False])
def test_costs_know_that_the_vae_and_a_frozen_unet_learn_nothing(omni, trainable):
    diffusion, module = opened(omni / "epsilon")
    module.unet.requires_grad_(trainable)
    image, conditions = torch.zeros(3, 8, 8, dtype=torch.uint8), torch.randn(3, 16, requires_grad=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        with FlopCounterMode(display=False) as forward:
            loss = diffusion.losses(module, conditions, torch.zeros(16), [image], [0])
        with FlopCounterMode(display=False) as backward:
            loss.backward()
    size = diffusion.size()
    assert forward_flops(size).linear * diffusion.tokens == pytest.approx(forward.get_total_flops(), rel=0.01)
    # The layers before the first cross-attention need no input gradient, which the count ignores.
    counted = backward_flops(size, trainable=trainable, upstream_trainable=True).linear * diffusion.tokens
    assert counted == pytest.approx(backward.get_total_flops(), rel=0.1)
    assert all(weight.grad is None for weight in module.vae.parameters())


@pytest.mark.parametrize("target", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("steps", [150, 400, 501, 999, 1000])
def test_an_ideal_denoiser_samples_its_distribution(omni, target, steps):
    diffusion, _ = opened(omni / "epsilon")
    diffusion.spec["scheduler"] |= {"prediction_type": target, "timestep_spacing": "linspace"}
    alphas = diffusers().DDPMScheduler.from_config(diffusion.spec["scheduler"]).alphas_cumprod.double()
    mean, deviation, decoded = 1.0, 0.5, []

    def unet(noisy, timestep, _):
        signal, spread = alphas[timestep].sqrt(), (1 - alphas[timestep]).sqrt()
        surprise = (noisy.double() - signal * mean) / ((signal * deviation) ** 2 + spread**2)
        clean, added = mean + signal * deviation**2 * surprise, spread * surprise
        predictions = {"epsilon": added, "sample": clean, "v_prediction": signal * added - spread * clean}
        return SimpleNamespace(sample=predictions[target])

    def decode(latents):
        decoded.append(latents)
        return SimpleNamespace(sample=latents[:, :3])

    vae = SimpleNamespace(decode=decode, config=SimpleNamespace(scaling_factor=1))
    diffusion.sample(SimpleNamespace(unet=unet, vae=vae), torch.zeros(2, 3, 16), torch.zeros(16), steps, 1, 0)
    # The exact flow only shifts and scales the first noise. DDIM's error falls as 1 / steps.
    start = np.random.default_rng(0).standard_normal((2, 4, 4, 4))
    np.testing.assert_allclose(decoded[0], mean + deviation * start, atol=4 / steps)


@pytest.mark.parametrize("kind", ["FlowMatchEulerDiscreteScheduler", "EDMEulerScheduler"])
def test_a_scheduler_without_betas_is_refused(omni, tmp_path, kind):
    folder = shutil.copytree(omni / "epsilon", tmp_path / "pipeline")
    getattr(diffusers(), kind)().save_pretrained(folder / "scheduler")
    with pytest.raises(PlaitError, match=f"{kind} as its scheduler, which has no beta schedule.*DDIM"):
        opened(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"vae": ["diffusers", "AutoencoderTiny"]},
            "AutoencoderTiny as its vae, where plait needs AutoencoderKL",
        ),
        ({"unet": [None, None]}, "without a unet"),
    ],
)
def test_the_component_at_fault_is_named(omni, tmp_path, change, message):
    index = shutil.copytree(omni / "epsilon", tmp_path / "pipeline") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(PlaitError, match=message):
        opened(index.parent)


def test_half_precision_weights_stand_in_for_absent_ones_only(omni, tmp_path):
    pipeline(omni / "epsilon").to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    rounded = opened(omni / "epsilon")[1].half().float()
    torch.testing.assert_close(opened(tmp_path)[1].state_dict(), rounded.state_dict(), rtol=0, atol=0)
    (tmp_path / "unet" / "diffusion_pytorch_model.safetensors").write_bytes(b"damaged")
    with pytest.raises(PlaitError, match="cannot load the unet weights"):
        opened(tmp_path)
