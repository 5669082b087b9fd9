"""Documents, a source's settings and `data.overlong`, on both kinds of model."""

import io
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from plait.core.errors import PlaitError, RowError
from plait.core.sample.conversation import Conversation, ImageSlot, Turn
from plait.core.sample.preprocessor import UNSUPERVISED
from plait.core.shapes import SampleShape
from plait.data.overlong import fit_shape
from plait.data.samples import SampleReader
from plait.models.registry import open_model
from plait.recipe import SourceSettings, load_recipe
from tests.support import omni as pieces
from tests.support.tiny import WORDS

IMAGE = ImageSlot()
SEEN, DRAWN = "<|image|>" * 16, "<|draw|><|query_0|><|query_1|><|query_2|>"


@pytest.fixture(scope="module")
def models(tiny, omni):
    sections = {"native": {"pretrained": str(tiny / "untied")}, "composed": pieces.model(omni)}
    return {
        name: open_model(
            load_recipe({"model": model, "data": {"path": "."}, "output": "."}).model
        ).preprocessor()
        for name, model in sections.items()
    }


def picture(number):
    file = io.BytesIO()
    Image.new("RGB", (40, 16 + 24 * (number % 2)), (number, 0, 0)).save(file, "PNG")
    return file.getvalue()


def reader_of(preprocessor, *turns, **settings):
    """For one row, whose turns are each a role and then its content."""
    count = sum(turn.count(IMAGE) for turn in turns)
    row = Conversation(tuple(Turn(turn[0], turn[1:]) for turn in turns), tuple(map(picture, range(count))))
    source = SimpleNamespace(settings=SourceSettings("rows.jsonl", **settings))
    dataset = SimpleNamespace(sources=[source], source_of=lambda _: source, conversation=lambda _: row)
    return SampleReader(dataset, preprocessor, 10**6)


def learned(sample):
    return sample.labels[1:][sample.labels[1:] != UNSUPERVISED].tolist()


def spelled(reader):
    decode = reader.preprocessor.decode
    return [(decode(sample.input_ids), decode(learned(sample))) for sample in reader.samples(0)]


def random_reader(rng, models):
    name = rng.choice(sorted(models))

    def content():
        words = [" ".join(rng.choices(WORDS, k=rng.randint(1, 12))) for _ in range(rng.randint(1, 2))]
        return rng.sample([*words, *[IMAGE] * (images := rng.choice([0, 0, 1, 2]))], len(words) + images)

    roles = rng.choice([["document"], ["user", "assistant"] * rng.randint(1, 3)])
    images = rng.choice(["auto", "input", "target", "both"]) if name == "composed" else "auto"
    turns = [(role, *content()) for role in roles]
    return reader_of(models[name], *turns, images=images, supervise=rng.choice(["auto", "auto", "all"]))


def media_of(sample):
    """Each one's tokens, and what its items are, where they lie in it."""
    items = [(phase, item) for phase, listed in sample.items.items() for item in listed]
    found = [
        (
            sample.input_ids[start:stop].tolist(),
            [
                (phase, replace(item, start=item.start - start))
                for phase, item in items
                if start <= item.start < stop
            ],
        )
        for start, stop in sample.media
    ]
    assert sum(len(own) for _, own in found) == len(items)
    return found


def test_truncating_keeps_the_longest_start_that_cuts_no_image(models):
    kept = 0
    for rng in map(random.Random, range(150)):
        reader = random_reader(rng, models)
        (whole,) = reader.samples(0)
        most = rng.randint(1, len(whole.input_ids))
        length = next((start for start, stop in whole.media if start < most < stop), most)
        drawn = any(item.start < length for item in whole.items.get("image_generator", ()))
        short = replace(reader, max_length=most, overlong="truncate")
        if not (drawn or (whole.labels[1:length] != UNSUPERVISED).any()):
            with pytest.raises(RowError, match=r"nothing is supervised within .*data\.max_length"):
                short.samples(0)
            continue
        (sample,) = short.samples(0)
        assert sample.input_ids.tolist() == whole.input_ids[:length].tolist()
        assert sample.labels.tolist() == whole.labels[:length].tolist()
        assert media_of(sample) == media_of(whole)[: sum(start < length for start, _ in whole.media)]
        kept += 1
    assert kept > 75


def test_splitting_loses_no_label_and_cuts_no_image(models):
    split = 0
    for rng in map(random.Random, range(200)):
        reader = random_reader(rng, models)
        (whole,) = reader.samples(0)
        most = rng.randint(len(whole.input_ids) // 5 + 1, len(whole.input_ids))
        try:
            samples = replace(reader, max_length=most, overlong="split").samples(0)
        except RowError as error:
            too_large = max((stop - start for start, stop in whole.media), default=1) >= most
            assert too_large or (not reader.dataset.conversation(0).is_document and "no room" in str(error))
            continue
        assert all(len(sample.input_ids) <= most for sample in samples)
        assert [token for sample in samples for token in learned(sample)] == learned(whole)
        assert [sample.continues for sample in samples] == [False] + [True] * (len(samples) - 1)
        assert all(medium in media_of(whole) for sample in samples for medium in media_of(sample))
        targets = [len(sample.items.get("image_generator", ())) for sample in (whole, *samples)]
        assert targets[0] == sum(targets[1:])
        placeholders = np.isin(
            whole.input_ids, [whole.input_ids[item.start] for item in whole.items["vision"]]
        )
        for sample in samples:
            filled = sum(item.backbone_tokens for item in sample.items["vision"])
            assert np.isin(sample.input_ids, whole.input_ids[placeholders]).sum() == filled
        split += len(samples) > 1
    assert split > 100


def test_a_chat_is_split_after_an_answer(models):
    reader = reader_of(models["native"], *[("user", "goat kite"), ("assistant", "red door")] * 2)
    exchange, answer = (
        "User: goat kite<end_of_utterance>\nAssistant: red door<end_of_utterance>",
        " red door<end_of_utterance>",
    )
    assert spelled(replace(reader, max_length=20, overlong="split")) == [
        (f"<|start|>{exchange}", answer),
        (f"<|start|>\n{exchange}", answer),
    ]


def test_an_answer_is_never_split_from_all_of_its_question(models):
    reader = reader_of(models["composed"], ("user", IMAGE, "goat kite door red left"), ("assistant", "red"))
    with pytest.raises(RowError, match="no room for its answer"):
        replace(reader, max_length=20, overlong="split").samples(0)


def test_an_image_that_fits_no_part_rejects_the_row(models):
    reader = reader_of(models["composed"], ("document", "goat", IMAGE, "kite"))
    with pytest.raises(RowError, match=r"takes 16 tokens.*data\.max_length \(4\)"):
        replace(reader, max_length=4, overlong="split").samples(0)


@pytest.mark.parametrize(
    ("images", "slot", "label"),
    [
        ("auto", SEEN, ""),
        ("input", SEEN, ""),
        ("target", DRAWN, "<|draw|>"),
        ("both", DRAWN + SEEN, "<|draw|>"),
    ],
)
def test_a_documents_images_are_what_its_source_says(models, images, slot, label):
    reader = reader_of(models["composed"], ("document", "goat kite", IMAGE, "door"), images=images)
    assert spelled(reader) == [(f"goat kite{slot}door<|end|>", f" kite{label}door<|end|>")]


def test_a_captioned_picture_is_drawn_from_its_caption(models):
    turns = ("user", IMAGE), ("assistant", "goat")
    describing = f"User: {SEEN}\nAssistant: goat<|end|>\n", " goat<|end|>"
    drawing = f"User: goat\nAssistant: {DRAWN}<|end|>\n", " <|draw|><|end|>"
    assert spelled(reader_of(models["composed"], *turns, images="target")) == [drawing]
    assert spelled(reader_of(models["composed"], *turns, images="both")) == [describing, drawing]


def test_an_answers_image_can_be_an_input_to_a_model_that_draws(models):
    reader = reader_of(models["composed"], ("user", "goat"), ("assistant", IMAGE, "kite"), images="input")
    assert spelled(reader) == [(f"User: goat\nAssistant: {SEEN}kite<|end|>\n", " kite<|end|>")]


def test_targets_without_a_generator_are_refused_at_once(models):
    with pytest.raises(PlaitError, match=r"rows\.jsonl has images: both.*model\.generators\.image"):
        reader_of(models["native"], ("document", "goat"), images="both")


@pytest.mark.parametrize(
    ("turn", "supervise", "reason"),
    [
        (("document", " \n"), "auto", "holds no text"),
        (("document", IMAGE), "auto", "holds no text"),
        (("document", "goat"), "answers", "no answers.*supervise: all"),
        (("user", "goat"), "auto", "no assistant turn"),
    ],
)
def test_a_row_with_every_label_masked_is_rejected(models, turn, supervise, reason):
    with pytest.raises(RowError, match=reason):
        reader_of(models["native"], turn, supervise=supervise).samples(0)


def test_supervising_all_needs_no_answer(models):
    ((text, labels),) = spelled(reader_of(models["native"], ("user", "goat"), supervise="all"))
    assert text == f"<|start|>{labels}" == "<|start|>User: goat<end_of_utterance>\n"


def test_a_listed_shape_is_fitted_too():
    shape = SampleShape(20, 10, {"vision": [(16, 4)] * 3})
    assert fit_shape(shape, 32, "reject") == [shape]
    assert (
        fit_shape(shape, 31, "reject")
        == fit_shape(shape, 10, "truncate")
        == fit_shape(shape, 3, "split")
        == []
    )
    assert fit_shape(shape, 16, "truncate") == [SampleShape(4, 2, shape.items)]
    parts = [(part.tokens, part.text, part.continues) for part in fit_shape(shape, 10, "split")]
    assert parts == [(8, 0, False), (10, 6, True), (10, 10, True), (4, 4, True)]
