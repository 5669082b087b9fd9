"""A small seeded model, and rows that are uneven in every way."""

import json

import numpy as np
from PIL import Image

from tests.support.models.random_smolvlm import save_random_model

WORDS = ["goat", "kite", "cello", "door", "red", "left", "four", "exit"]


def save_model(folder, tied=False, dropout=0.0, layers=2, heads=(4, 2), ffn=48):
    block = {
        "hidden_size": 8 * heads[0],
        "intermediate_size": ffn,
        "num_hidden_layers": 2,
        "num_attention_heads": heads[0],
    }
    block |= {"initializer_range": 0.1, "attention_dropout": dropout}
    save_random_model(
        folder,
        words=WORDS,
        text={**block, "num_key_value_heads": heads[1], "num_hidden_layers": layers},
        vision={**block, "image_size": 16, "patch_size": 4},
        merge=2,
        image_processor={"size": {"longest_edge": 32}},
        tied=tied,
    )


def save_data(folder):
    rng = np.random.default_rng(0)

    def words(most):
        return " ".join(rng.choice(WORDS, rng.integers(1, most)))

    def picture():
        name = f"{rng.integers(10**9)}.png"
        Image.fromarray(rng.integers(256, size=(*rng.integers(20, 70, 2), 3), dtype=np.uint8)).save(
            folder / name
        )
        return name

    def row(images, turns=1):
        messages = []
        for turn in range(turns):
            tags = "<image>" * len(images) if turn == 0 else ""
            messages += [
                {"role": "user", "content": tags + words(30)},
                {"role": "assistant", "content": words(20)},
            ]
        return {"messages": messages, "images": images}

    def rows(*image_counts):
        return [row([picture() for _ in range(count)], 1 + at % 2) for at, count in enumerate(image_counts)]

    # Its header is whole, so it fails only after its step has been compiled.
    (folder / "cut.png").write_bytes((folder / picture()).read_bytes()[:200])
    late, early = row([picture(), "cut.png", picture()]), row(["absent.png"])
    files = {
        "mixed": rows(3, 0, 1, 0, 4, 2, 0, 1, 0),
        "one_image": [{**row([]), "images": []} for _ in range(5)] + rows(1),
        "no_image": rows(0, 0, 0, 0, 0),
        "two_rows": rows(2, 0),
        "one_row": rows(3),
        "bad_rows": [*rows(1, 0), reworded(late), *rows(2), early, {"messages": []}, *rows(1)],
        # In batches of three: images, none, only one that fails late, only bad rows, and a short batch.
        "epoch": [*rows(2, 0, 1), *rows(0, 0, 0), *rows(0, 0), late, early, late, early, *rows(1, 3)],
    }
    for name, content in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in content))


def reworded(row):
    *turns, last = row["messages"]
    return row | {"messages": [*turns, last | {"content": f"red {last['content']}"}]}


def rows_to_validate_on(file):
    """Like the file's, but not the same, since those would not be trained on."""
    other = file.with_name(f"{file.stem}_reworded.jsonl")
    other.write_text("".join(json.dumps(reworded(row)) + "\n" for row in read_lines(file) if row["messages"]))
    return other


def recipe(folder, output, data="mixed", model="untied"):
    """One step of plain gradient descent on every row, from which the gradient can be read back."""
    return {
        "model": {"pretrained": str(folder / model)},
        "data": {"path": str(folder / f"{data}.jsonl"), "shuffle": False, "workers": 0},
        "train": {
            "optimizer": "sgd",
            # Large, so that rounding the weights costs the gradient no digits.
            "lr": 1024,
            "lr_schedule": "constant",
            "grad_clip": None,
            "precision": "fp32",
        },
        "parallel": {"device_type": "cpu"},
        "output": str(output),
    }


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
