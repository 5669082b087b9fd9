"""A row as its samples, under any chat template."""

import json
from types import SimpleNamespace

import pytest

from plait.core.sample.preprocessor import Sample
from plait.data.samples import SampleReader
from plait.models.chat.tokenizer import ChatTokenizer
from tests.support.data.opening import open_path
from tests.support.models.chats import (
    TOKENIZER,
)


@pytest.fixture
def samples(tmp_path):
    def read(template, *turns, tokenizer=TOKENIZER, supervise="auto", limit=(9999,), **columns):
        chat = ChatTokenizer(tokenizer, template, "<image>", strings_only=True)

        def tokenize(turns, *_, **options):
            encoded = chat.encode(turns, [], **options)
            return Sample(*encoded[:2], {}, weights=encoded.weights, postponed=encoded.postponed)

        (path := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": turns, **columns}))
        preprocessor = SimpleNamespace(tokenize=tokenize, phases=(), opening_token=0)
        return SampleReader(open_path(path, supervise=supervise), preprocessor, *limit).samples(0)

    return read
