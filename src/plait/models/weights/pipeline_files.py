"""Reads a Stable Diffusion pipeline's files through diffusers."""

import importlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from plait.core.errors import PlaitError
from plait.models.weights.hub import Origin
from plait.models.weights.lazy_model import LazyModel
from plait.models.weights.tensor_files import find_tensors

CLASSES = {"unet": "UNet2DConditionModel", "vae": "AutoencoderKL"}
_SUPPORTED = "plait supports Stable Diffusion 1 and 2 text-to-image pipelines, as diffusers saves them"
# Each asks for an input beside the latents, the time and the condition.
_EXTRA_INPUTS = ("addition_embed_type", "class_embed_type", "num_class_embeds", "encoder_hid_dim")


def diffusers() -> Any:
    """Import diffusers on first use, since that takes a second and only a generator needs it."""
    try:
        library = importlib.import_module("diffusers")
    except ImportError as error:
        raise PlaitError(f"an image generator needs diffusers ({error}); pip install diffusers") from error
    # Every rank would repeat its progress bars and warnings.
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


def read_pipeline(origin: Origin) -> dict[str, dict[str, Any]]:
    """Read the configs of its `unet`, `vae` and `scheduler`, with their defaults written out."""
    library = diffusers()
    with origin.reading("pipeline", f"{_SUPPORTED}."):
        index = library.DiffusionPipeline.load_config(origin.name, revision=origin.revision)
        _check_components(origin, index)
        configs = {
            name: _complete_config(getattr(library, kind), origin, name)
            for name, kind in (CLASSES | {"scheduler": "DDPMScheduler"}).items()
        }
        library.DDPMScheduler.from_config(configs["scheduler"])
    unet, vae = configs["unet"], configs["vae"]
    extra = [name for name in _EXTRA_INPUTS if unet[name]]
    if unet["in_channels"] != vae["latent_channels"]:
        extra.append("in_channels")
    if not isinstance(unet["cross_attention_dim"], int):
        extra.append("cross_attention_dim")
    if extra:
        raise origin.error(f"has a UNet with {extra[0]} set to {unet[extra[0]]}; {_SUPPORTED}")
    if (vae["in_channels"], vae["out_channels"]) != (3, 3):
        raise origin.error(f"has a VAE that is not for RGB images; {_SUPPORTED}")
    if (target := configs["scheduler"]["prediction_type"]) not in ("epsilon", "v_prediction", "sample"):
        raise origin.error(f"has a scheduler that predicts {target}; {_SUPPORTED}")
    return configs


def _check_components(origin: Origin, index: dict[str, Any]) -> None:
    for name, kind in CLASSES.items():
        found = index.get(name, [None])[-1]
        if found is None:
            raise origin.error(f"is a {index.get('_class_name')} without a {name}; {_SUPPORTED}")
        if found != kind:
            raise origin.error(f"has {found} as its {name}, where plait needs {kind}; {_SUPPORTED}")
    # DDPM's defaults would otherwise give a schedule that the UNet never saw.
    scheduler = diffusers().DDPMScheduler.load_config(
        origin.name, revision=origin.revision, subfolder="scheduler"
    )
    if not (scheduler.get("beta_schedule") or scheduler.get("trained_betas")):
        raise origin.error(
            f"has {scheduler.get('_class_name')} as its scheduler, which has no beta schedule; "
            "plait supports those that have one, such as DDIM, PNDM, EulerDiscrete and DPMSolverMultistep"
        )


def open_component(origin: Origin, name: str, config: dict[str, Any], dtype: torch.dtype) -> LazyModel:
    kind = getattr(diffusers(), CLASSES[name])
    with torch.device("meta"):
        module = kind.from_config(config).eval()
    shapes = {key: tensor.shape for key, tensor in module.state_dict().items()}

    def assign(state: dict[str, Tensor]) -> nn.Module:
        module.load_state_dict(state, assign=True)
        return module

    with origin.reading(f"{name} weights", f"{_SUPPORTED}."):
        tensors = find_tensors(origin.name, origin.revision, "diffusion_pytorch_model.safetensors", name)
        if {key: tensor.shape for key, tensor in tensors.items()} == shapes:
            return LazyModel.trace(tensors, dtype, assign)
        # Older names and other kinds of file are left to diffusers, which reads them whole.
        try:
            module, report = _load_variant(kind, origin, name, None)
        except OSError as error:
            # Many pipelines come in half precision alone. A damaged file is not passed over.
            if "Unable to load weights" in str(error):
                raise
            try:
                module, report = _load_variant(kind, origin, name, "fp16")
            except OSError:
                raise error from None
    origin.require_complete(report["missing_keys"])
    return LazyModel.of_loaded(module.to(dtype))


def _load_variant(
    kind: Any, origin: Origin, name: str, variant: str | None
) -> tuple[nn.Module, dict[str, Any]]:
    return kind.from_pretrained(
        origin.name,
        revision=origin.revision,
        subfolder=name,
        variant=variant,
        torch_dtype=torch.float32,
        output_loading_info=True,
    )


def _complete_config(kind: Any, origin: Origin, subfolder: str) -> dict[str, Any]:
    stored = kind.load_config(origin.name, revision=origin.revision, subfolder=subfolder)
    return {key: stored.get(key, value.default) for key, value in inspect.signature(kind).parameters.items()}
