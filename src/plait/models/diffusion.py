"""A Stable Diffusion pipeline as the image generator. The backbone takes its text encoder's place."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from plait.core.errors import PlaitError
from plait.core.parts import IMAGE_GENERATOR, PartSize
from plait.core.sample.preprocessor import Payload
from plait.kernels.host_to_device import to_device
from plait.models.encoders import Spec
from plait.models.inputs import Activations, ItemInputs
from plait.models.interface import Part
from plait.models.weights.hub import Origin
from plait.models.weights.lazy_model import LazyModel
from plait.models.weights.pipeline_files import CLASSES, diffusers, open_component, read_pipeline
from plait.recipe import PIECE_KEYS

_STEPS, _GUIDANCE = 30, 3.0
# In place of none, at the last timestep of a schedule that ends in pure noise.
_FAINTEST_SIGNAL = 2**-12


def describe_diffusion(origin: Origin) -> Spec:
    configs = read_pipeline(origin)
    latent_size = np.min(configs["unet"]["sample_size"] or 64)
    size = int(latent_size) * _reduction(configs["vae"])
    return configs | {"settings": {"loss_weight": 1.0, "queries": 64, "size": size, "condition_dropout": 0.1}}


def _reduction(vae: dict[str, Any]) -> int:
    return 2 ** (len(vae["block_out_channels"]) - 1)


class Diffusion:
    """Picklable, and holds no weights. An item is one target image, and its tokens are its latents."""

    def __init__(self, spec: Spec) -> None:
        self.spec, settings = spec, spec["settings"]
        self.loss_weight: float = settings["loss_weight"]
        self.condition_dropout: float = settings["condition_dropout"]
        self.queries: int = settings["queries"]
        self.edge: int = settings["size"]
        self.condition_width: int = spec["unet"]["cross_attention_dim"]
        reduction = _reduction(spec["vae"])
        if self.edge % reduction:
            raise PlaitError(
                f"{PIECE_KEYS[IMAGE_GENERATOR]}.size is {self.edge}, "
                f"but this pipeline's VAE needs a multiple of {reduction}"
            )
        self.latent_shape = (spec["vae"]["latent_channels"], self.edge // reduction, self.edge // reduction)
        self.tokens = (self.edge // reduction) ** 2

    def measure(self, extent: Any) -> list[tuple[int, int]]:
        return [(self.tokens, self.queries)]

    def scaled_size(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = min(1.0, self.edge / min(size))
        return round(size[0] * scale), round(size[1] * scale)

    def cut(self, image: Any) -> Sequence[Payload]:
        """The largest central square."""
        square = ImageOps.fit(image, (self.edge, self.edge), Image.Resampling.BICUBIC)
        return [np.array(square, dtype=np.uint8).transpose(2, 0, 1).copy()]

    def blank(self, tokens: int) -> Payload:
        return np.zeros((3, self.edge, self.edge), dtype=np.uint8)

    def build(self) -> nn.Module:
        library = diffusers()
        return nn.ModuleDict(
            {name: getattr(library, CLASSES[name]).from_config(self.spec[name]) for name in CLASSES}
        )

    def lazy_model(self, origin: Origin, dtype: torch.dtype = torch.float32) -> LazyModel:
        components = {name: open_component(origin, name, self.spec[name], dtype) for name in CLASSES}
        stored = {weight: each.stored[weight] for each in components.values() for weight in each.stored}
        return LazyModel(nn.ModuleDict({name: each.module for name, each in components.items()}), stored)

    def part(self, module: Any) -> Part:
        return _Denoiser(self, module)

    def size(self) -> PartSize:
        """Counted on a run without data. Images are of one size, so attention is folded into the weights."""
        with torch.device("meta"):
            module: Any = self.build()
        outputs: list[int] = []
        for layer in module.unet.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.GroupNorm | nn.LayerNorm | nn.SiLU):
                layer.register_forward_hook(lambda _, __, output: outputs.append(output.numel()))
        with torch.device("meta"), torch.no_grad():
            with FlopCounterMode(display=False) as encoding:
                module.vae.encode(torch.empty(1, 3, self.edge, self.edge))
            with FlopCounterMode(display=False) as denoising:
                conditions = torch.empty(1, self.queries, self.condition_width)
                module.unet(torch.empty(1, *self.latent_shape), torch.empty(1), conditions)
        return PartSize(
            parameters=sum(parameter.numel() for parameter in module.parameters()),
            block_weights=denoising.get_total_flops() // (2 * self.tokens),
            fixed_weights=encoding.get_total_flops() // (2 * self.tokens),
            matrices=sum(isinstance(layer, nn.Linear | nn.Conv2d) for layer in module.unet.modules()),
            activation_width=sum(outputs) // self.tokens,
        )

    def losses(
        self,
        module: Any,
        conditions: Tensor,
        unconditional: Tensor,
        images: Sequence[Tensor],
        seeds: Sequence[int],
    ) -> Tensor:
        """Each image's mean squared error in denoising. `conditions` has a row for each query of each."""
        schedule, vae = self._schedule, module.vae
        timesteps, dropped, jitter, noise = (
            to_device(torch.from_numpy(np.stack(drawn)), conditions.device)
            for drawn in zip(*map(self._chance, seeds), strict=True)
        )
        with torch.no_grad():
            posterior = vae.encode((torch.stack(list(images)) / 127.5 - 1).to(conditions.dtype)).latent_dist
            latents = (posterior.mean + posterior.std * jitter) * vae.config.scaling_factor
        noisy = schedule.add_noise(latents, noise, timesteps)
        targets = {"epsilon": noise, "sample": latents}.get(schedule.config.prediction_type)
        if targets is None:
            targets = schedule.get_velocity(latents, noise, timesteps)
        conditions = conditions.view(len(images), self.queries, self.condition_width)
        conditions = torch.where(dropped.view(-1, 1, 1), unconditional, conditions)
        predicted = module.unet(noisy.to(conditions.dtype), timesteps, conditions).sample
        return (predicted - targets).square().mean(dim=(1, 2, 3))

    def sample(
        self,
        module: Any,
        conditions: Tensor,
        unconditional: Tensor,
        steps: int | None,
        guidance: float | None,
        seed: int,
    ) -> list[Image.Image]:
        """By DDIM, with classifier-free guidance. `conditions` is (images, queries, width)."""
        steps = _STEPS if steps is None else steps
        if guidance is None:
            # Without dropout the model has never learned what to steer away from.
            guidance = _GUIDANCE if self.condition_dropout else 1.0
        if not (0 <= guidance < math.inf and seed >= 0):
            raise PlaitError(f"guidance is {guidance} and seed is {seed}; both must be finite, and 0 or more")
        most = self._schedule.config.num_train_timesteps
        if not 1 <= steps <= most:
            raise PlaitError(f"steps is {steps}, but this pipeline takes from 1 to {most}")
        timesteps = np.linspace(most, 0, steps, endpoint=False).round().astype(np.int64) - 1
        # diffusers' DDIM steps to t - most // steps, which is the next timestep only for some counts.
        alphas = [*self._schedule.alphas_cumprod[timesteps].tolist(), 1.0]
        noise = np.random.default_rng(seed).standard_normal((len(conditions), *self.latent_shape))
        latents = torch.from_numpy(noise).to(conditions.device, torch.float32)
        both = torch.cat([unconditional.expand_as(conditions), conditions])
        for timestep, (alpha, next_alpha) in zip(timesteps.tolist(), pairwise(alphas), strict=True):
            predicted = module.unet(latents.repeat(2, 1, 1, 1).to(both.dtype), timestep, both).sample
            unguided, guided = predicted.float().chunk(2)
            clean, added = self._separate(latents, unguided.lerp(guided, guidance), alpha)
            latents = math.sqrt(next_alpha) * clean + math.sqrt(1 - next_alpha) * added
        pixels = module.vae.decode((latents / module.vae.config.scaling_factor).to(both.dtype)).sample.float()
        pixels = ((pixels + 1) * 127.5).round().clamp(0, 255).to("cpu", torch.uint8)
        return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in pixels]

    def _separate(self, noisy: Tensor, predicted: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
        """The clean latents and the noise that a prediction implies, where `alpha` is the signal's share."""
        signal, spread = math.sqrt(alpha), math.sqrt(1 - alpha)
        match self._schedule.config.prediction_type:
            case "epsilon":
                return (noisy - spread * predicted) / (signal or _FAINTEST_SIGNAL), predicted
            case "sample":
                return predicted, (noisy - signal * predicted) / spread
            case _:
                return signal * noisy - spread * predicted, signal * predicted + spread * noisy

    @cached_property
    def _schedule(self) -> Any:
        return diffusers().DDPMScheduler.from_config(self.spec["scheduler"])

    def _chance(self, seed: int) -> tuple[Any, ...]:
        """All that is random about one image, drawn on the host so that no device or batch changes it."""
        rng = np.random.default_rng(seed)
        timestep = rng.integers(self._schedule.config.num_train_timesteps)
        dropped = rng.random() < self.condition_dropout
        return timestep, dropped, *rng.standard_normal((2, *self.latent_shape), dtype=np.float32)


class _Denoiser(Part[ItemInputs]):
    """The UNet's skip connections join its first block to its last, so it is run whole."""

    def __init__(self, diffusion: Diffusion, module: Any) -> None:
        super().__init__([module], fixed=module.vae.parameters())
        self.diffusion, self.module = diffusion, module

    @property
    def inner_layers(self) -> Sequence[nn.Module]:
        models = diffusers().models
        kinds = models.resnet.ResnetBlock2D, models.attention.BasicTransformerBlock
        layers = (*self.module.vae.encoder.modules(), *self.module.unet.modules())
        return [layer for layer in layers if isinstance(layer, kinds)]

    def stem(self, inputs: ItemInputs) -> Activations:
        conditions, unconditional = inputs.features[:-1], inputs.features[-1]
        return Activations(
            self.diffusion.losses(self.module, conditions, unconditional, inputs.items, inputs.seeds)
        )
