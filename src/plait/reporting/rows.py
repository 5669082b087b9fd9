"""`plait data show`: rows as the model sees them."""

import json
from collections.abc import Iterator
from itertools import groupby, islice

import numpy as np
from rich.text import Text

from plait.core.errors import PlaitError, RowError
from plait.core.sample.preprocessor import UNSUPERVISED, Preprocessor, Sample
from plait.data.dataset import open_dataset
from plait.data.samples import SampleReader
from plait.models.registry import open_model
from plait.recipe import Recipe
from plait.reporting.progress import describe_rejection
from plait.reporting.text import plain_console, printable


def show_rows(recipe: Recipe, limit: int | None, *, as_json: bool) -> None:
    data = recipe.data
    dataset = open_dataset(data.sources, data)
    reader = SampleReader.of(dataset, open_model(recipe.model).preprocessor(), data)
    console = plain_console()
    for warning in dataset.account.warnings():
        plain_console(stderr=True).print(printable(warning), style="yellow")
    for index, samples in islice(_accepted(reader), limit):
        file, row = dataset.locate(index)
        for number, sample in enumerate(samples, start=1):
            if as_json:
                ids, labels = sample.input_ids.tolist(), sample.labels.tolist()
                line = {"file": file, "row": row, "input_ids": ids, "labels": labels}
                weights = _weights(sample)
                print(json.dumps(line | ({} if set(weights) <= {0, 1} else {"weights": weights})))
                continue
            shape, which = sample.shape, f", sample {number} of {len(samples)}" if len(samples) > 1 else ""
            heading = f"{file}, row {row}{which}: {shape.tokens} tokens, {shape.supervised} [[supervised]]"
            console.print(printable(heading), style="bold")
            console.print(_marked(sample, reader.preprocessor))


def _accepted(reader: SampleReader) -> Iterator[tuple[int, list[Sample]]]:
    errors, any_accepted = plain_console(stderr=True), False
    for index in range(len(reader.dataset)):
        try:
            samples = reader.decodable_samples(index)
        except RowError as error:
            errors.print(describe_rejection(reader.rejection(index, error)), style="yellow")
        else:
            any_accepted = True
            yield index, samples
    if not any_accepted:
        raise PlaitError("data.path: every row was rejected, for the reasons above")


def _weights(sample: Sample) -> list[float]:
    """Each token's loss weight, as the row wrote it and not as float32 rounds it. 0 is no loss."""
    weights = (sample.labels != UNSUPERVISED) * (1 if sample.weights is None else sample.weights)
    return [float(f"{weight:.7g}") for weight in weights.tolist()]


def _marked(sample: Sample, preprocessor: Preprocessor) -> Text:
    """Shows supervised text in colour, and in brackets that survive a pipe. Each item's tokens are folded."""
    # The start of the item that each token is in, or -1.
    owners = np.full(len(sample.input_ids), -1)
    for items in sample.items.values():
        for item in items:
            owners[item.start : item.start + item.backbone_tokens] = item.start
    kinds = list(zip(owners, _weights(sample), strict=True))
    text = Text()
    for (owner, weight), run in groupby(range(len(kinds)), key=kinds.__getitem__):
        ids = sample.input_ids[list(run)].tolist()
        if owner >= 0:
            rest = f"*{len(ids)}" if len(set(ids)) == 1 else f"…{preprocessor.decode(ids[-1:])}"
            text.append(preprocessor.decode(ids[:1]) + rest, style="cyan")
        elif weight:
            text.append(f"[[{printable(preprocessor.decode(ids))}]]", style="bold green")
            text.append("" if weight == 1 else f"*{weight:g}", style="bold yellow")
        else:
            text.append(printable(preprocessor.decode(ids)))
    return text
