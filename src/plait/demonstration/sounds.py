"""Four kinds of sound, of varied length, pitch and volume."""

import random
from pathlib import Path

import numpy as np

KINDS = ("hum", "siren", "beeping", "hiss")
_RATE = 16_000
# Most clips are short and a few are long, like the images.
_SECONDS = (0.3, 0.3, 0.4, 0.4, 0.5, 1.0, 2.0)


def save_sound(file: Path, kind: str, rng: random.Random) -> None:
    import soundfile

    time = np.arange(round(rng.choice(_SECONDS) * _RATE)) / _RATE
    noise = np.random.default_rng(rng.getrandbits(32)).uniform(-1, 1, len(time))
    cycle, pitch = np.sin(2 * np.pi * rng.uniform(6, 9) * time), rng.uniform(300, 600)
    tones = {
        "hum": np.sin(2 * np.pi * pitch / 3 * time),
        "siren": np.sin(2 * np.pi * np.cumsum(2 * pitch * (1 + cycle / 2)) / _RATE),
        "beeping": np.sin(2 * np.pi * 4 * pitch * time) * (cycle > 0),
        "hiss": noise,
    }
    soundfile.write(file, rng.uniform(0.2, 0.9) * tones[kind] + 0.01 * noise, _RATE)
