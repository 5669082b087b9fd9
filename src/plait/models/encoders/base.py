"""The base class of a composed model's encoders, each a stock Hugging Face module made from a spec."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from plait.core.errors import PlaitError
from plait.core.parts import PartSize
from plait.core.sample.preprocessor import Payload
from plait.models.encoders.configs import Json
from plait.models.interface import Part
from plait.models.weights.hub import Origin, quiet_transformers
from plait.models.weights.lazy_model import LazyModel
from plait.recipe.pieces import PIECE_KEYS

Spec = dict[str, Any]
"""Everything that defines an encoder or generator but its weights, as JSON for a composed model's config."""


class Encoder(ABC):
    """An architecture with its settings. It is picklable, and holds no weights.

    Neighbouring tokens are concatenated into one feature, which the projector turns into a backbone token.
    """

    feature_width: int
    merged: int
    """The number of tokens in one feature."""
    sampling_rate: int = 0
    phase: ClassVar[str]
    default_settings: ClassVar[Mapping[str, int]]
    earlier_settings: ClassVar[Mapping[str, int]] = {}
    """How a saved model was trained, if it is older than these settings."""
    config_overrides: ClassVar[Json] = {}
    """These switch off what plait does not train, such as a pooling head."""
    module_options: ClassVar[Json] = {}
    """Arguments of the module's class besides its config."""

    def __init__(self, spec: Spec) -> None:
        self.config: Json = spec["config"]
        for name, value in spec["settings"].items():
            if name not in self.default_settings:
                raise self.bad_setting(
                    name,
                    f"does not apply to a {self.config['model_type'].removesuffix('_vision_model')} encoder, "
                    f"which takes {', '.join(self.default_settings)}; remove it",
                )
            if not isinstance(self.default_settings[name], bool) and (type(value) is not int or value < 1):
                raise self.bad_setting(name, f"must be a whole number from 1, not {value!r}")
        self.settings: dict[str, int] = {**self.default_settings, **self.earlier_settings, **spec["settings"]}

    @classmethod
    @abstractmethod
    def preprocessing(cls, saved: Json) -> Json:
        """What plait uses of a preprocessor config, with the architecture's defaults for what it lacks."""

    @classmethod
    def first_settings(cls, config: Json) -> dict[str, int]:
        """Returns the settings that a new encoder of this kind starts with."""
        return dict(cls.default_settings)

    @classmethod
    def complaint(cls, config: Json, preprocessing: Json) -> str | None:
        """Why this checkpoint cannot be used, though its architecture can."""
        return None

    @abstractmethod
    def module_class(self) -> Any: ...

    @abstractmethod
    def blocks(self, module: Any) -> Sequence[nn.Module]: ...

    @abstractmethod
    def stem_size(self, module: Any) -> PartSize:
        """Per token. Every layer but the first passes gradients back, so it counts among `block_weights`."""

    @abstractmethod
    def measure(self, extent: Any) -> list[tuple[int, int]]:
        """Return each item's encoder and backbone tokens, from an image's size or a clip's length."""

    @abstractmethod
    def cut(self, medium: Any) -> Sequence[Payload]:
        """Cut an upright RGB image or an audio clip into the items that `measure` promised."""

    @abstractmethod
    def blank(self, tokens: int) -> Payload: ...

    @abstractmethod
    def features(self, module: Any, item: Tensor) -> Tensor:
        """Encode one item, through the module's own `forward` wherever that can take it."""

    @abstractmethod
    def part(self, module: Any) -> Part:
        """Return the part that encodes many items at once, as `features` would. It may alter the module."""

    def cut_frame(self, frame: Any) -> Payload:
        return self.cut(frame)[-1]

    def scaled_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the least (width, height) that gives an image's items without losing detail."""
        return size

    def size(self) -> PartSize:
        with torch.device("meta"):
            module = self.build()
        stem, blocks = self.stem_size(module), self.blocks(module)
        linears = [layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)]
        config = self.stock_config()
        heads = config.num_attention_heads
        head_width = self.config.get("head_dim") or config.hidden_size // heads
        return PartSize(
            parameters=sum(parameter.numel() for parameter in module.parameters()),
            stem_weights=stem.stem_weights,
            block_weights=stem.block_weights + sum(layer.weight.numel() for layer in linears),
            blocks=len(blocks),
            width=config.hidden_size,
            attention_width=len(blocks) * heads * head_width,
            heads=heads,
            num_kv_heads=heads,
            # 8 hidden + 2 ffn in a plain block.
            activation_width=stem.activation_width
            + sum(layer.in_features + layer.out_features for layer in linears)
            - 2 * len(blocks) * config.hidden_size,
        )

    def build(self) -> nn.Module:
        with quiet_transformers():
            return self.module_class()(self.stock_config(), **self.module_options)

    def lazy_model(self, origin: Origin, dtype: torch.dtype = torch.float32) -> LazyModel:
        return origin.weights(self.module_class(), self.stock_config(), dtype, **self.module_options)

    def stock_config(self) -> Any:
        """A new one each time, since a module keeps its choice of attention there."""
        with quiet_transformers():
            return transformers.AutoConfig.for_model(**self.config)

    def bad_setting(self, name: str, complaint: str) -> PlaitError:
        return PlaitError(f"{PIECE_KEYS[self.phase]}.{name} {complaint}")
