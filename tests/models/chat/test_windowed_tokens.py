"""A long text gives the tokens that it would give whole, and a row far over the limit is given up early."""

import random
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from plait.core.errors import RowError
from plait.core.sample.token_limit import token_limit
from plait.models.chat import windowed_tokens
from plait.models.registry import open_model
from plait.recipe import load_recipe
from tests.models.test_long_rows import reader_of
from tests.support.tiny import WORDS, recipe

PIECES = [*WORDS, " ", " ", " ", "\n\n", "<end>", "é", "e\u0301", "漢字", "🙂", "2026", "-"]


def text_of(seed, pieces):
    """With runs that are longer than a window."""
    rng = random.Random(seed)
    return "".join(
        rng.choice(PIECES) * (rng.randrange(900) if rng.random() < 0.005 else 1) for _ in range(pieces)
    )


@pytest.fixture(scope="module", params=["bytes", "unigram", "words"])
def backend(request):
    model, splitter, trainer = {
        "bytes": (models.BPE(), pre_tokenizers.ByteLevel(), trainers.BpeTrainer),
        "unigram": (models.Unigram(), pre_tokenizers.Metaspace(), trainers.UnigramTrainer),
        "words": (models.WordLevel(unk_token="?"), pre_tokenizers.Whitespace(), trainers.WordLevelTrainer),
    }[request.param]
    backend = Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), splitter
    settings = trainer(vocab_size=120, special_tokens=["?", "<end>"], show_progress=False)
    backend.train_from_iterator([text_of(0, 3000), " ".join(PIECES)], settings)
    return backend


@pytest.mark.parametrize("seed", range(4))
def test_windows_give_the_tokens_of_the_whole(backend, seed, monkeypatch):
    monkeypatch.setattr(windowed_tokens, "WINDOW", 512)
    monkeypatch.setattr(windowed_tokens, "_AGREED", 64)
    whole = backend.encode(text := text_of(seed, 3000), add_special_tokens=False)
    ids, spans = windowed_tokens.tokenize(backend, text)
    assert (ids.tolist(), list(map(tuple, spans.tolist()))) == (whole.ids, whole.offsets)


def test_a_text_that_fits_is_never_given_up(backend):
    text = " " * 200_000 + text_of(0, 100)
    with token_limit(len(backend.encode(text))):
        windowed_tokens.refuse_if_far_too_long(backend, text)
    with token_limit(100), pytest.raises(RowError, match=r"more than data.max_length \(100\)"):
        windowed_tokens.refuse_if_far_too_long(backend, "<end>" * 20_000)


@pytest.fixture(scope="module")
def preprocessor(tiny):
    return open_model(load_recipe(recipe(tiny, "run")).model).preprocessor()


@pytest.mark.parametrize("roles", [["document"], ["user", "assistant"], ["user", "assistant"] * 50])
def test_a_row_far_over_the_limit_is_not_tokenized_whole(preprocessor, roles, monkeypatch):
    read, window = [], windowed_tokens._window

    def counted(backend, text, start, stop):
        read.append(len(text[start:stop]))
        return window(backend, text, start, stop)

    monkeypatch.setattr(windowed_tokens, "_window", counted)
    text = f"{WORDS[0]} " * (10**6 // len(roles))
    reader = replace(reader_of(preprocessor, *((role, text) for role in roles)), max_length=8192)
    with pytest.raises(RowError, match=r"more than data.max_length \(8192\)"):
        reader.samples(0)
    assert 0 < sum(read) <= 3 * windowed_tokens.WINDOW


def test_a_row_of_several_windows_is_still_split_whole(preprocessor):
    reader = reader_of(preprocessor, ("document", f"{WORDS[0]} " * 150_000))
    parts = replace(reader, max_length=8192, overlong="split").samples(0)
    assert sum(part.shape.supervised for part in parts) == reader.samples(0)[0].shape.supervised >= 150_000
