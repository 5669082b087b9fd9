"""Small pieces with seeded random weights, saved as the hub's are, and made without a download."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from plait.models.weights.hub import quiet_transformers
from plait.models.weights.pipeline_files import diffusers


def word_tokenizer(words: Iterable[str], controls: Sequence[str], **roles: str) -> Any:
    """A token for each of these words, with or without a space before it, and bytes for the rest."""
    whole = [spelling for word in ("User", "Assistant", *words) for spelling in (word, f"Ġ{word}")]
    tokens = dict.fromkeys([*controls, *sorted(pre_tokenizers.ByteLevel.alphabet()), *whole])
    backend = Tokenizer(
        models.BPE({token: index for index, token in enumerate(tokens)}, [], ignore_merges=True)
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(controls))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def save_backbone(folder: Path, words: Iterable[str], model_type: str = "llama", **settings: Any) -> None:
    tokenizer = word_tokenizer(words, ["<|end|>"], eos_token="<|end|>")
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    with seeded_quietly():
        config = transformers.AutoConfig.for_model(model_type, **ids | settings)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def save_vit(folder: Path, **settings: Any) -> None:
    with seeded_quietly():
        transformers.ViTModel(transformers.ViTConfig(**settings)).save_pretrained(folder)


def save_whisper(folder: Path, *, width: int, layers: int, heads: int, mel_bins: int) -> None:
    shape = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    settings: dict[str, Any] = {
        f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in shape.items()
    }
    # The decoder is never used, so it gets no vocabulary to speak of.
    settings |= {"vocab_size": 1, "begin_suppress_tokens": None, "decoder_layers": 0}
    settings |= {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "decoder_start")}
    with seeded_quietly():
        config = transformers.WhisperConfig(d_model=width, num_mel_bins=mel_bins, init_std=0.06, **settings)
        transformers.WhisperModel(config).save_pretrained(folder)
        transformers.WhisperFeatureExtractor(feature_size=mel_bins).save_pretrained(folder)


def random_vae(channels: Sequence[int], latent_channels: int = 4) -> Any:
    """Each width in `channels` after the first halves the image."""
    with seeded_quietly():
        return diffusers().AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * len(channels),
            up_block_types=["UpDecoderBlock2D"] * len(channels),
            block_out_channels=channels,
            latent_channels=latent_channels,
            norm_num_groups=4,
            mid_block_add_attention=False,
        )


def fit_vae(vae: Any, pictures: torch.Tensor, steps: int, batch: int = 16) -> float:
    """Teach it these images, given as bytes, and scale its latents to unit variance. Returns its error."""
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps, pct_start=0.1)
    pixels = pictures / 127.5 - 1
    with seeded_quietly():
        for _ in range(steps):
            shown = pixels[torch.randint(len(pixels), (batch,))]
            posterior = vae.encode(shown).latent_dist
            error = (vae.decode(posterior.sample()).sample - shown).square().mean()
            (error + 1e-3 * posterior.kl().mean() / posterior.mean[0].numel()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    with torch.no_grad():
        latents = vae.encode(pixels[:256]).latent_dist.mean
        vae.register_to_config(scaling_factor=float(1 / latents.std()))
        return float((vae.decode(latents).sample - pixels[:256]).square().mean())


def save_pipeline(
    folder: Path, vae: Any, *, edge: int, channels: Sequence[int], scheduler: Mapping[str, Any] | None = None
) -> None:
    """Stable Diffusion's architecture around `vae`, for images of `edge` pixels, without a text encoder."""
    library = diffusers()
    with seeded_quietly():
        unet = library.UNet2DConditionModel(
            sample_size=edge // 2 ** (len(vae.config.block_out_channels) - 1),
            in_channels=vae.config.latent_channels,
            out_channels=vae.config.latent_channels,
            down_block_types=["CrossAttnDownBlock2D"] * len(channels),
            up_block_types=["CrossAttnUpBlock2D"] * len(channels),
            mid_block_type=None,
            block_out_channels=channels,
            layers_per_block=1,
            cross_attention_dim=channels[-1],
            attention_head_dim=2,
            norm_num_groups=4,
        )
        # A small UNet learns the velocity far sooner than the noise, which says little at the noisiest steps.
        settings = {
            "prediction_type": "v_prediction",
            "beta_schedule": "squaredcos_cap_v2",
            **(scheduler or {}),
        }
        noise = library.DDIMScheduler(steps_offset=1, clip_sample=False, **settings)
        absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
        library.StableDiffusionPipeline(
            vae=vae, unet=unet, scheduler=noise, requires_safety_checker=False, **absent
        ).save_pretrained(folder)


@contextmanager
def seeded_quietly() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), quiet_transformers():
        torch.default_generator.manual_seed(0)
        yield
