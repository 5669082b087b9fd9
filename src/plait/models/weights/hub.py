"""Reads Hugging Face models by name or folder, with errors that name the recipe's key."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.utils.hub import cached_file, extract_commit_hash

from plait.core.errors import PlaitError
from plait.models.weights.lazy_model import LazyModel
from plait.models.weights.tensor_files import find_tensors

_FAULTS = (OSError, ValueError, TypeError, RuntimeError, ImportError, SafetensorError, StrictDataclassError)


@dataclass(frozen=True)
class Origin:
    key: str
    """The recipe key that names the model, such as `model.encoders.vision`."""
    name: str

    @cached_property
    def revision(self) -> str:
        """A hub model's commit, fixed at first use: an export must not mix in weights published meanwhile."""
        for index in ("config.json", "model_index.json"):
            # A name that leads nowhere is reported by whatever reads it next.
            with suppress(*_FAULTS):
                return extract_commit_hash(cached_file(self.name, index), None) or "main"
        return "main"

    def error(self, problem: str) -> PlaitError:
        return PlaitError(f"{self.key}: {self.name} {problem}")

    @contextmanager
    def reading(
        self, what: str, advice: str = "It must be a Hugging Face model's name or folder."
    ) -> Iterator[None]:
        try:
            with quiet_transformers():
                yield
        except _FAULTS as error:
            cause = str(error).strip().split("\n")[0]
            raise PlaitError(
                f"{self.key}: cannot load the {what} of {self.name} ({cause}). {advice}"
            ) from error

    def json(self, filename: str) -> dict[str, Any]:
        """Read a JSON file of the model, or return an empty dict if there is none."""
        path = cached_file(
            self.name, filename, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return dict(json.loads(Path(path).read_bytes())) if path else {}

    def config(self) -> Any:
        with self.reading("config"):
            saved = self.json("config.json")
        if "auto_map" in saved and saved.get("model_type") not in transformers.CONFIG_MAPPING:
            raise self.error(
                "needs code from its repository, which plait never runs; "
                "choose a copy in transformers' own format, whose name often ends in -hf"
            )
        with self.reading("config"):
            return transformers.AutoConfig.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False
            )

    def weights(
        self, model_class: Any, config: Any, dtype: torch.dtype = torch.float32, **options: Any
    ) -> LazyModel:
        """Open the weights lazily. A checkpoint that lacks a tensor is refused, not filled at random."""

        def load(name: str | None, **more: Any) -> Any:
            module, report = model_class.from_pretrained(
                name, config=config, dtype=dtype, output_loading_info=True, **options, **more
            )
            self.require_complete(report["missing_keys"])
            return module

        with self.reading("weights"):
            if tensors := find_tensors(self.name, self.revision, "model.safetensors"):
                lazy_model = LazyModel.trace(tensors, dtype, lambda state: load(None, state_dict=state))
                self._read_generation_config(lazy_model.module)
            else:
                lazy_model = LazyModel.of_loaded(
                    load(self.name, revision=self.revision, trust_remote_code=False)
                )
            self._tie(lazy_model)
        return lazy_model

    def _read_generation_config(self, module: Any) -> None:
        if module.can_generate():
            with suppress(OSError):
                module.generation_config = transformers.GenerationConfig.from_pretrained(
                    self.name, revision=self.revision
                )

    def _tie(self, lazy_model: LazyModel) -> None:
        """Tie the weights that a checkpoint stores twice."""
        module = lazy_model.module
        for names in module.get_expanded_tied_weights_keys(all_submodels=True).items():
            copy, original = map(module.get_parameter, names)
            if copy is not original:
                if not lazy_model.are_equal(copy, original):
                    raise self.error(
                        f"has {' and '.join(names)} tied in its config, but they differ; "
                        "set tie_word_embeddings to false there"
                    )
                owner, _, name = names[0].rpartition(".")
                setattr(module.get_submodule(owner), name, original)
                del lazy_model.stored[copy]

    def require_complete(self, missing_tensors: Any) -> None:
        if missing := sorted(missing_tensors):
            raise self.error(
                f"lacks {len(missing)} of its tensors, such as {missing[0]}; use a complete checkpoint"
            )


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers' progress bars and warnings, which every rank would repeat."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
