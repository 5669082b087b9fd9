"""One row about some media, through a model's preprocessor as training reads it."""

import json
from functools import cache

import numpy as np
from PIL import Image

from plait.core.sample.preprocessor import UNSUPERVISED
from plait.data.dataset import open_dataset
from plait.data.samples import SampleReader
from plait.models.registry import open_model
from plait.recipe import DataSettings, ModelSettings


def opened(model, **processor):
    """Each is opened once."""
    return _opened(str(model), json.dumps(processor))


@cache
def _opened(model, processor):
    source = open_model(ModelSettings(model, processor=json.loads(processor)))
    return source, source.preprocessor()


def asking(question, answer="A", **more):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        **more,
    }


def reader_of(preprocessor, folder, row, **data):
    """A row that is a `Path` is the file itself."""
    if isinstance(row, dict):
        (folder / "rows.jsonl").write_text(json.dumps(row))
    settings = DataSettings(folder / "rows.jsonl" if isinstance(row, dict) else row, **data)
    return SampleReader.of(open_dataset(settings.sources, settings), preprocessor, settings)


def read(preprocessor, folder, row, **data):
    """The row's sample, and its items' payloads."""
    reader = reader_of(preprocessor, folder, row, **data)
    (sample,) = reader.samples(0)
    return sample, reader.payloads(0, [("vision", item) for item in sample.items["vision"]])


def learned(preprocessor, sample):
    return preprocessor.decode(sample.input_ids[sample.labels != UNSUPERVISED].tolist())


def save_picture(path, size, seed=0, **options):
    """Smooth, so that resizers agree on it."""
    coarse = np.random.default_rng(seed).integers(40, 216, size=(3, 3, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize(size).save(path, **options)
    return path.name
