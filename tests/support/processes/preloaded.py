"""What the fork server imports, so that the processes which it forks need not."""

import importlib
from contextlib import suppress

from plait.core.garbage_collection import frozen_for_gc

_MODULES = [
    "plait.training.main",
    "plait.cli.main",
    "plait.models.diffusion",
    "transformers.models.auto.processing_auto",
    "transformers.models.idefics3.modeling_idefics3",
    "transformers.models.idefics3.processing_idefics3",
    "transformers.models.siglip.modeling_siglip",
    "transformers.models.whisper.modeling_whisper",
    "diffusers.models.autoencoders",
    "diffusers.models.unets",
    "peft",
    "av",
    "pytest",
]

with frozen_for_gc():
    for name in _MODULES:
        with suppress(ImportError):
            importlib.import_module(name)
