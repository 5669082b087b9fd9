"""What the audio encoders share: a clip is cut into windows, which are packed."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from plait.core.arithmetic import ceil_div
from plait.core.parts import AUDIO
from plait.core.sample.preprocessor import Sound
from plait.kernels.attention.packed import Packing, use_packed_attention
from plait.models.encoders.base import Encoder, Spec
from plait.models.encoders.joining import join_runs
from plait.models.inputs import Activations, ItemInputs
from plait.models.interface import Part


class WindowEncoder(Encoder):
    """An item is one window: full ones from the clip's start, then what is left."""

    phase = AUDIO
    default_settings: ClassVar = {"merge": 4, "pad": False}
    earlier_settings: ClassVar = {"pad": False}

    def __init__(self, spec: Spec, *, width: int, window: int) -> None:
        super().__init__(spec)
        self.sampling_rate = spec["preprocessing"]["sampling_rate"]
        self.window = window
        """The length of a window, in audio samples."""
        self.merged = self.settings["merge"]
        self.feature_width = self.merged * width
        if self.merged > (tokens := self.tokens_of(window)):
            raise self.bad_setting(
                "merge", f"is {self.merged}, but a window has only {tokens} tokens; lower it"
            )

    @abstractmethod
    def tokens_of(self, samples: int) -> int:
        """The number of tokens that cover one window's sound, which is at least 1."""

    @abstractmethod
    def embed(self, module: Any, items: Sequence[Tensor]) -> list[Tensor]:
        """Each window as the first block's input, (tokens, width)."""

    @abstractmethod
    def last_norm(self, module: Any) -> nn.Module:
        """From the last block's output to the module's `last_hidden_state`."""

    def fixed(self, module: Any) -> Iterable[nn.Parameter]:
        return ()

    def measure(self, extent: int) -> list[tuple[int, int]]:
        tokens = [self.tokens_of(min(self.window, extent - start)) for start in self._starts(extent)]
        return [(self.computed(count), ceil_div(count, self.merged)) for count in tokens]

    def computed(self, heard: int) -> int:
        """The tokens that the encoder computes for a window whose sound covers so many."""
        return heard

    def windows(self, sound: Sound) -> list[Sound]:
        return [sound[start : start + self.window] for start in self._starts(len(sound))]

    def part(self, module: Any) -> Part:
        return WindowPart(self, module)

    def _starts(self, samples: int) -> range:
        return range(0, max(samples, 1), self.window)


class WindowPart(Part[ItemInputs]):
    def __init__(self, encoder: WindowEncoder, tower: Any) -> None:
        super().__init__([tower], encoder.blocks(tower), encoder.fixed(tower), [encoder.last_norm(tower)])
        use_packed_attention(tower)
        self.encoder, self.tower = encoder, tower

    def stem(self, inputs: ItemInputs) -> Activations:
        return self.resume(inputs, torch.cat(self.encoder.embed(self.tower, inputs.items)))

    def resume(self, inputs: ItemInputs, hidden: Tensor) -> Activations:
        packing = Packing.of(inputs.lengths, hidden.device, causal=False)
        return Activations(hidden[None], {"attention_mask": packing})

    def head(self, inputs: ItemInputs, state: Activations) -> Tensor:
        windows = self.encoder.last_norm(self.tower)(state.hidden).squeeze(0).split(list(inputs.lengths))
        # A padded window's further tokens have heard only silence.
        heard = zip(windows, inputs.backbone_tokens, strict=True)
        return torch.cat([join_runs(each, self.encoder.merged)[:rows] for each, rows in heard])
