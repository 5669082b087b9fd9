"""What the demo's model has learned, as a table and three scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from rich.console import Console
from rich.table import Table
from rich.text import Text

from plait.demonstration.conversations import QUESTION, REQUEST, SUBJECTS, LabelledFile
from plait.inference.asking import ask
from plait.inference.loading import load_model
from plait.reporting.text import printable

_LONGEST_ANSWER = 4
_DENOISING_STEPS = 10


def evaluate(
    console: Console, folder: Path, images: Sequence[LabelledFile], sounds: Sequence[LabelledFile]
) -> None:
    model = load_model(folder)
    drawings = [
        LabelledFile(folder / "drawn" / f"{'-'.join(words)}.png", " ".join(words)) for words in SUBJECTS
    ]
    for drawing in drawings:
        drawing.path.unlink(missing_ok=True)
        request = REQUEST.format(drawing.name)
        ask(model, request, {}, drawing.path, _LONGEST_ANSWER, steps=_DENOISING_STEPS, guidance=1.5)
    groups = {"unseen images": images, "unheard sounds": sounds, "of its own drawings": drawings}
    answers = {example: _name(model, example) for examples in groups.values() for example in examples}

    table = Table("the model", "this", "which is", "and says")
    for verb, examples in {"sees": images[:2], "hears": sounds[:2], "draws": drawings[1::5]}.items():
        for example in examples:
            said = Text(printable(answers[example]), "green" if answers[example] == example.name else "red")
            as_thumbnail = console.color_system and example.kind == "image"
            shown = (
                _thumbnail(example.path)
                if as_thumbnail
                else Text(example.path.relative_to(folder).as_posix())
            )
            table.add_row(verb, shown, example.name, said)
    console.print(table)
    for title, examples in groups.items():
        right = sum(answers[example] == example.name for example in examples)
        console.print(f"Accuracy on {len(examples)} {title}: {right / len(examples):.0%} (measured).")


def _name(model: Any, example: LabelledFile) -> str:
    return ask(model, QUESTION, {example.kind: [example.path]}, None, _LONGEST_ANSWER)


def _thumbnail(path: Path, edge: int = 14) -> Text:
    """Two pixels a character: the upper in its foreground, the lower in its background."""
    with Image.open(path) as image:
        small = image.resize((edge, edge))
    text = Text()
    for y in range(0, edge, 2):
        for x in range(edge):
            text.append(
                "▀", f"rgb{small.getpixel((x, y))} on rgb{small.getpixel((x, y + 1))}".replace(", ", ",")
            )
        text.append("\n")
    return text
