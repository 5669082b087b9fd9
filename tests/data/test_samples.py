import json
import wave
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from PIL import Image

from plait.core.errors import RowError
from plait.core.parts import AUDIO, IMAGE_GENERATOR, VISION
from plait.core.sample.conversation import AudioSlot, Conversation, ImageSlot, Turn
from plait.core.sample.preprocessor import UNSUPERVISED, Item, Sample
from plait.data.dataset import open_dataset
from plait.data.media import resizing
from plait.data.samples import Rejection, SampleReader, lay_out, payloads
from plait.loader import tasks
from plait.loader.packed_items import unpack_items
from plait.recipe import DataSettings
from tests.support.spies import spy

IMAGE, CLIP = ImageSlot(), AudioSlot()


@dataclass
class ColumnPreprocessor:
    """A token for each character, and a one-token item for each column of pixels or sample of sound."""

    phases: tuple = (VISION,)
    supervised_role: str = "assistant"
    sampling_rate: int = 16_000
    cuts: list = field(default_factory=list)

    def tokenize(
        self, turns, image_sizes, clip_lengths=(), videos=(), *, as_prompt=False, supervise_all=False
    ):
        ids, labels, items = [], [], {phase: [] for phase in self.phases}
        counts = {IMAGE: enumerate(width for width, _ in image_sizes), CLIP: enumerate(clip_lengths)}
        for turn in turns:
            for piece in (*turn.content, ">" if as_prompt and turn is turns[-1] else ""):
                if isinstance(piece, str):
                    tokens = list(piece.encode())
                    labels += tokens if turn.role == self.supervised_role else [UNSUPERVISED] * len(tokens)
                else:
                    drawn = turn.role == "assistant" and IMAGE_GENERATOR in self.phases
                    phase = AUDIO if piece == CLIP else IMAGE_GENERATOR if drawn else VISION
                    source, count = next(counts[piece])
                    items[phase] += [Item(source, at, 1, len(ids) + at, 1) for at in range(count)]
                    tokens = [0] * count
                    labels += [UNSUPERVISED] * count
                ids += tokens
        return Sample(np.array(ids), np.array(labels), items)

    def cut(self, phase, medium):
        values = medium if phase == AUDIO else np.asarray(medium)[0, :, 0]
        self.cuts.append((phase, len(values)))
        return list(-values.astype(np.float32) if phase == IMAGE_GENERATOR else values)


def everything(sample):
    return [(phase, item) for phase, items in sample.items.items() for item in items]


def exchange(question, answer, images=(), audios=()):
    return Conversation((Turn("user", question), Turn("assistant", answer)), images, audios)


def save_columns(path, greys):
    Image.fromarray(np.array([greys], dtype=np.uint8)).save(path)


@pytest.fixture
def reader(tmp_path):
    save_columns(tmp_path / "a.png", [10, 11])
    save_columns(tmp_path / "b.png", [20, 21, 22])
    question = {"from": "human", "value": "Q"}
    rows = [
        {"images": ["a.png", "b.png"], "conversations": [question, {"from": "gpt", "value": "Yes"}]},
        {"conversations": [question]},
        {"conversations": [question, {"from": "gpt", "value": " \n"}]},
        {"image": "a.png", "conversations": [question, {"from": "gpt", "value": "<image>"}]},
        {"audio": "x.wav", "image": "a.png", "conversations": [question, {"from": "gpt", "value": "Yes"}]},
    ]
    (tmp_path / "train.json").write_text(json.dumps(rows))
    data = DataSettings(tmp_path / "train.json")
    return SampleReader(open_dataset(data.sources, data), ColumnPreprocessor(), max_length=9)


def test_a_sample_of_exactly_max_length_is_laid_out_without_pixels(reader):
    shape = reader.samples(0)[0].shape
    assert (shape.tokens, shape.text, shape.supervised) == (9, 4, 3)
    assert reader.preprocessor.cuts == []


def test_a_rank_that_only_encodes_an_item_parses_its_row_once_and_does_not_tokenize(reader):
    [[shape]] = tasks.measure(reader, [0])
    item = unpack_items(shape.packed_items)[VISION][3]
    with spy(ColumnPreprocessor, "tokenize") as tokenize, spy(type(reader.dataset), "conversation") as parse:
        _, decoded = tasks.decode(reader, 0, {}, {(VISION, 7): item})
        assert (decoded, tokenize.call_count, parse.call_count) == ({(VISION, 7): [21]}, 0, 1)
        tasks.decode(reader, 0, {0: (0, shape)}, {(VISION, 7): item})
        assert (tokenize.call_count, parse.call_count) == (1, 2)


def test_items_that_change_after_measuring_reject_the_row_even_with_the_same_shape(reader, tmp_path):
    [[shape]] = tasks.measure(reader, [0])
    save_columns(tmp_path / "a.png", [10, 11, 12])
    save_columns(tmp_path / "b.png", [20, 21])
    assert reader.samples(0)[0].shape == shape
    assert "changed on disk" in tasks.decode(reader, 0, {0: (0, shape)}, {}).reason


def test_a_row_that_has_lost_an_image_is_rejected_also_by_a_rank_that_only_encodes(reader):
    [[shape]] = tasks.measure(reader, [0])
    lost = replace(unpack_items(shape.packed_items)[VISION][3], source=2)
    assert "changed on disk" in tasks.decode(reader, 0, {}, {(VISION, 7): lost}).reason


def test_a_longer_sample_is_rejected(reader):
    with pytest.raises(RowError, match=r"9 tokens \(5 of them for images\).*data\.max_length \(8\)"):
        replace(reader, max_length=8).samples(0)


@pytest.mark.parametrize(("index", "reason"), [(0, "no token"), (1, "no assistant turn"), (2, "is blank")])
def test_a_row_that_teaches_nothing_is_rejected(reader, index, reason):
    with pytest.raises(RowError, match=reason):
        replace(reader, preprocessor=ColumnPreprocessor(supervised_role="nobody")).samples(index)


def test_payloads_follow_the_items_and_each_image_is_decoded_once(reader):
    items = everything(reader.samples(0)[0])
    pixels = reader.payloads(0, [items[4], items[0], items[2]])
    assert pixels == [22, 10, 20]
    assert reader.preprocessor.cuts == [(VISION, 3), (VISION, 2)]


def test_only_the_needed_images_are_opened(reader, tmp_path):
    items = everything(reader.samples(0)[0])
    (tmp_path / "a.png").unlink()
    assert len(reader.payloads(0, items[2:])) == 3
    with pytest.raises(RowError, match=r"a\.png' does not exist"):
        reader.payloads(0, items)


def test_too_few_pieces_reject_the_row(reader, tmp_path):
    items = everything(reader.samples(0)[0])
    save_columns(tmp_path / "b.png", [20])
    with pytest.raises(RowError, match=r"b\.png' gave too few pieces"):
        reader.payloads(0, items)


def test_a_clip_is_laid_out_and_cut_at_the_encoders_rate(reader, tmp_path):
    pytest.importorskip("soundfile")
    pytest.importorskip("soxr")
    with wave.open(str(tmp_path / "x.wav"), "wb") as file:
        file.setparams((2, 2, 48_000, 0, "NONE", ""))
        file.writeframes(bytes(4 * 9))
    reader = replace(reader, preprocessor=ColumnPreprocessor((AUDIO, VISION)))
    assert reader.payloads(4, everything(reader.samples(4)[0])) == [0, 0, 0, 10, 11]
    assert reader.preprocessor.cuts == [(AUDIO, 3), (VISION, 2)]
    with pytest.raises(RowError, match="5 of them for images and audio"):
        replace(reader, max_length=8).samples(4)


def test_an_image_alone_is_an_answer_only_for_a_model_that_draws(reader):
    drawing = replace(reader, preprocessor=ColumnPreprocessor((IMAGE_GENERATOR,)))
    assert drawing.payloads(3, everything(drawing.samples(3)[0])) == [-10, -11]
    with pytest.raises(RowError, match=r"only images.*model\.generators\.image"):
        reader.samples(3)


def test_an_input_that_is_also_a_target_is_decoded_once_and_cut_for_each(tmp_path, monkeypatch):
    save_columns(tmp_path / "a.png", [10, 11])
    conversation = exchange((IMAGE,), (IMAGE,), (tmp_path / "a.png",) * 2)
    preprocessor = ColumnPreprocessor((VISION, IMAGE_GENERATOR))
    decoded, load_image = [], resizing.load_image
    monkeypatch.setattr(resizing, "load_image", lambda source: decoded.append(source) or load_image(source))
    wanted = everything(lay_out(conversation, preprocessor))
    assert payloads(conversation, preprocessor, wanted[::-1]) == [-11, -10, 11, 10]
    assert (len(decoded), len(preprocessor.cuts)) == (1, 2)


def test_without_a_generator_an_image_in_an_answer_is_an_input(tmp_path):
    save_columns(tmp_path / "a.png", [10])
    sample = lay_out(exchange(("Q",), (IMAGE, "A"), (tmp_path / "a.png",)), ColumnPreprocessor())
    assert [phase for phase, _ in everything(sample)] == [VISION]


def test_a_prompt_needs_no_answer():
    sample = lay_out(Conversation((Turn("user", ("Q",)),)), ColumnPreprocessor(), as_prompt=True)
    assert sample.input_ids.tolist() == list(b"Q>")


@pytest.mark.parametrize(
    ("phases", "question", "answer", "reason"),
    [
        ((VISION,), (CLIP,), ("A",), r"has audio, .* only text and images; add model\.encoders\.audio$"),
        ((AUDIO,), (IMAGE,), ("A",), r"has an image, .* only text and audio; add model\.encoders\.vision$"),
        ((), (IMAGE, CLIP), ("A",), r"an image and audio, .* only text; .*vision and model\.encoders\.audio"),
        ((), ("Q",), (IMAGE,), r"add model\.encoders\.vision, or model\.generators\.image"),
        (
            (IMAGE_GENERATOR,),
            (IMAGE,),
            (IMAGE,),
            r"outside the answers, .* text and images in answers; .*vision",
        ),
    ],
)
def test_a_modality_that_the_model_lacks_is_named_before_any_file_is_read(phases, question, answer, reason):
    images, audios = ((b"unread",) * (question + answer).count(slot) for slot in (IMAGE, CLIP))
    with pytest.raises(RowError, match=reason):
        lay_out(exchange(question, answer, images, audios), ColumnPreprocessor(phases))


def test_a_rejection_says_where_and_why(reader, tmp_path):
    assert reader.rejection(2, RowError("why")) == Rejection(str(tmp_path / "train.json"), 2, "why")
