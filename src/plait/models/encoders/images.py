"""What the vision encoders share: the way from an image to bytes, and from bytes to a model's input."""

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image, Resampling
from torch import Tensor

from plait.core.parts import VISION
from plait.kernels.host_to_device import to_device
from plait.models.encoders.base import Encoder, Spec
from plait.models.encoders.configs import Json


class ImageEncoder(Encoder):
    phase = VISION
    usual_mean: ClassVar[Any] = 0.5
    usual_deviation: ClassVar[Any] = 0.5
    usual_resampling: ClassVar[Resampling] = Resampling.BICUBIC

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        preprocessing = spec["preprocessing"]
        self.scale: float = preprocessing["rescale_factor"]
        self.statistics: list[list[float]] = [preprocessing["image_mean"], preprocessing["image_std"]]
        self.resampling = Resampling(preprocessing["resample"])
        self.patch = side_of(self.config["patch_size"])
        self.merge = self.settings["merge"]
        self.merged = self.merge**2
        self.feature_width = self.merged * self.config["hidden_size"]

    @classmethod
    def preprocessing(cls, saved: Json) -> Json:
        rescale, normalise = saved.get("do_rescale", True), saved.get("do_normalize", True)
        return {
            "rescale_factor": float(saved.get("rescale_factor", 1 / 255)) if rescale else 1.0,
            "image_mean": _per_channel(saved.get("image_mean", cls.usual_mean) if normalise else 0),
            "image_std": _per_channel(saved.get("image_std", cls.usual_deviation) if normalise else 1),
            "resample": Resampling(saved.get("resample", cls.usual_resampling)).value,
        }

    @classmethod
    def complaint(cls, config: Json, preprocessing: Json) -> str | None:
        if config["num_channels"] != 3:
            return f"has num_channels {config['num_channels']}; choose an encoder of RGB images"
        for key in ("image_size", "patch_size"):
            if np.ptp(config.get(key, 0)):
                return f"has {key} {config[key]}; choose an encoder in which that is square"
        return None

    def resized(self, image: Image, width: int, height: int) -> NDArray[np.uint8]:
        """Channels first. Bytes are a quarter of the size to pass between processes."""
        return np.asarray(image.resize((width, height), self.resampling)).transpose(2, 0, 1).copy()

    def normalised(self, pixels: Tensor, dtype: torch.dtype, channel_axis: int = -3) -> Tensor:
        statistics = to_device(torch.tensor(self.statistics), pixels.device)
        mean, deviation = statistics.view(2, 3, *[1] * (-1 - channel_axis))
        return (pixels * self.scale).sub_(mean).div_(deviation).to(dtype)


def side_of(square: int | list[int]) -> int:
    return square if isinstance(square, int) else square[0]


def _per_channel(values: Any) -> list[float]:
    return np.broadcast_to(np.asarray(values, dtype=float), 3).tolist()
