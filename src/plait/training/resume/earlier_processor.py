"""plait 0.1.0 passed over some of `model.processor`, which is now obeyed or refused."""

from dataclasses import replace

from plait.models.pretrained import Family
from plait.models.processing.processor_files import ProcessorFiles
from plait.models.processing.processor_settings import outranked_edges
from plait.models.registry import open_model
from plait.recipe import ModelSettings


def as_trained(model: ModelSettings) -> ModelSettings:
    """The model of a run that 0.1.0 began, with only the processor's settings that took effect there."""
    given = dict(model.processor)
    if isinstance(given.get("size"), dict):
        size = given.pop("size")
        outranked = outranked_edges(_processor(replace(model, processor=given)).saved | given)
        if kept := {edge: value for edge, value in size.items() if edge not in outranked}:
            given["size"] = kept
    ignored = _processor(replace(model, processor=given)).ignored() if given else ()
    return replace(model, processor={key: value for key, value in given.items() if key not in ignored})


def _processor(model: ModelSettings) -> ProcessorFiles:
    source = open_model(replace(model, lora=None))
    assert isinstance(source, Family), "a composed model takes no model.processor"
    return source.processor
