"""Small pieces for composed models, and rows that mix text, pictures, sound and drawing unevenly."""

import json
import wave
from importlib.util import find_spec

import numpy as np

from plait.demonstration.pieces import random_vae, save_backbone, save_pipeline
from tests.support.data.videos import save_video
from tests.support.models.encoders import KINDS, noise, save_encoder
from tests.support.tiny import WORDS

_BLOCKS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "initializer_range": 0.1}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
BACKBONES = {
    "llama": {"tie_word_embeddings": True},
    # With spare rows in its embedding, as the released ones have.
    "qwen2": {**_WINDOWS, "vocab_size": 320},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 12},
}
HAS_LIBRARIES = all(find_spec(name) for name in ("diffusers", "soundfile", "soxr", "av"))


def save_pieces(folder):
    for name, settings in BACKBONES.items():
        save_backbone(folder / name, WORDS, name, **_BLOCKS, **_HEADS, **settings)
    for kind in KINDS:
        save_encoder(kind, folder / kind)
    for target in ("epsilon", "v_prediction"):
        scheduler = {"prediction_type": target}
        save_pipeline(folder / target, random_vae((8, 8)), edge=8, channels=(8, 16), scheduler=scheduler)


def save_wave(path, samples, rate=16_000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())


def save_data(folder):
    rng = np.random.default_rng(0)

    def words(most):
        return " ".join(rng.choice(WORDS, rng.integers(1, most)))

    def picture():
        seed = rng.integers(10**9)
        noise(tuple(rng.integers(10, 50, 2)), seed).save(folder / f"{seed}.png")
        return f"{seed}.png"

    def clip():
        seed = rng.integers(10**9)
        save_wave(
            folder / f"{seed}.wav", noise(int(rng.integers(500, 20_000)), seed), rng.choice([8000, 16_000])
        )
        return f"{seed}.wav"

    def row(spelling):
        """A letter for each medium: v is seen, a is heard, g is drawn. A slash starts another exchange."""
        messages = []
        for exchange in spelling.split("/"):
            tags = [{"v": "<image>", "a": "<audio>"}[letter] for letter in exchange if letter != "g"]
            drawn = "<image>" * exchange.count("g")
            messages += [
                {"role": "user", "content": "".join(tags) + words(20)},
                {"role": "assistant", "content": drawn if exchange == "g" else words(9) + drawn},
            ]
        images = [picture() for letter in spelling if letter in "vg"]
        return {
            "messages": messages,
            "images": images,
            "audios": [clip() for _ in range(spelling.count("a"))],
        }

    def rows(spellings):
        return [row(spelling.strip("-")) for spelling in spellings.split()]

    # Their headers are whole, so they fail only after their step has been compiled.
    (folder / "cut.png").write_bytes((folder / picture()).read_bytes()[:100])
    bad_target, bad_input = row("vagg"), row("vagg")
    bad_target["images"][2] = bad_input["images"][0] = "cut.png"
    files = {
        "mixed": rows("vvaggg - a g/v aav - vg/ag ggg v"),
        "one_of_each": rows("- - vag - -"),
        "one_row": rows("vavaggg"),
        "only_drawing": rows("g gg g"),
        "no_drawing": rows("va - aa v"),
        "bad_rows": [*rows("vg -"), bad_target, *rows("ag"), bad_input],
        # In batches of three: all, text alone, then each alone, targets that all fail, and a short batch.
        "epoch": [*rows("vag - g  - - -  v - vv  - aa a  gg - -  - -"), bad_target, *rows("avg")],
    }
    files["videos"] = [
        each | {"video": save_video(folder / f"{number}.mp4", 6 + 15 * number, seed=number).name}
        for number, each in enumerate(rows("- va g"))
    ]
    for name, content in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in content))


def model(folder, backbone="llama", vision="siglip", audio="whisper", generator="epsilon"):
    """A recipe's `model` section."""
    drawing = {"loss_weight": 0.7, "queries": 3, "condition_dropout": 0.25}
    return {
        "backbone": str(folder / backbone),
        "encoders": {"vision": vision and str(folder / vision), "audio": audio and str(folder / audio)},
        "generators": {"image": generator and {"pretrained": str(folder / generator), **drawing}},
    }
