"""Documents, tools' results, and what holds for any text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.core.errors import RowError
from plait.core.sample.conversation import Turn
from plait.core.sample.preprocessor import UNSUPERVISED
from plait.models.chat.tokenizer import ChatTokenizer
from tests.models.chat.test_chat import (
    CHATML,
    CONTROLS,
    IMAGE,
    IMAGE_PROMPT,
    KEEPING,
    assistant,
    byte_tokenizer,
    supervised,
    user,
)

TOKENIZER = byte_tokenizer()
CHATS = {
    name: ChatTokenizer(TOKENIZER, template, "<image>", media_tokens=["<edge>"])
    for name, template in KEEPING.items()
}
CONTROL_IDS = TOKENIZER.convert_tokens_to_ids(CONTROLS)
seeded = settings(max_examples=100, deadline=None, derandomize=True)
awkward = st.sampled_from(
    [*CONTROLS, "<ima", "ge>", "<", "end>", "assistant\n", " ", "\n", "{{ 1 }}", "\U00020000"]
)
texts = st.lists(awkward | st.text(max_size=4), max_size=5).map("".join)
contents = st.lists(texts | st.just(IMAGE), max_size=4).map(tuple)
questions = st.builds(Turn, st.sampled_from(["user", "tool"]), contents)


def tool(*content):
    return Turn("tool", content)


def encode(chat, turns, **options):
    return chat.encode(turns, [IMAGE_PROMPT] * sum(turn.content.count(IMAGE) for turn in turns), **options)


def controls(encoded):
    return [token for token in encoded.input_ids if token in CONTROL_IDS]


def harmless(turn):
    return Turn(turn.role, tuple("x" if isinstance(part, str) else part for part in turn.content))


def written(content, image=""):
    return "".join(part if isinstance(part, str) else image for part in content)


@seeded
@given(st.sampled_from(sorted(CHATS)), st.lists(st.tuples(questions, contents), min_size=1, max_size=3))
def test_a_chats_labels_are_its_answers_and_its_text_stays_text(name, exchanges):
    turns = [turn for question, answer in exchanges for turn in (question, assistant(*answer))]
    encoded = encode(CHATS[name], turns)
    assert "".join(supervised(TOKENIZER, encoded)) == "".join(
        f"{written(answer)}<end>" for _, answer in exchanges
    )
    assert controls(encoded) == controls(encode(CHATS[name], list(map(harmless, turns))))
    assert {TOKENIZER.decode(encoded.input_ids[start:stop]) for start, stop in encoded.media} <= {
        IMAGE_PROMPT
    }


@seeded
@given(contents)
def test_a_documents_labels_are_its_text_and_its_text_stays_text(content):
    document = Turn("document", content)
    encoded = encode(CHATS["chatml"], [document])
    assert TOKENIZER.decode(encoded.input_ids) == f"<s>{written(content, IMAGE_PROMPT)}<end>"
    assert "".join(supervised(TOKENIZER, encoded)) == f"{written(content)}<end>"
    assert controls(encoded) == controls(encode(CHATS["chatml"], [harmless(document)]))
    spelled = [TOKENIZER.decode(encoded.input_ids[start:stop]) for start, stop in encoded.media]
    assert spelled == [IMAGE_PROMPT] * content.count(IMAGE)


@pytest.mark.parametrize(("bos", "opening", "resumption"), [("<s>", "<s>", "<s>"), (None, "", "<end>")])
def test_a_document_opens_with_the_first_token_where_there_is_one(bos, opening, resumption):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor, tokenizer.bos_token = None, bos
    chat = ChatTokenizer(tokenizer, CHATML, "<image>")
    encoded = encode(chat, [Turn("document", ("A goat.",))])
    assert tokenizer.decode(encoded.input_ids) == f"{opening}A goat.<end>"
    assert supervised(tokenizer, encoded) == ["A goat.<end>"]
    assert tokenizer.decode([chat.opening_token]) == resumption


def test_a_document_with_invalid_unicode_is_rejected():
    with pytest.raises(RowError, match="not valid Unicode"):
        encode(CHATS["chatml"], [Turn("document", ("\ud83d",))])


def test_supervising_all_of_a_chat_leaves_out_only_its_first_token_and_its_media():
    turns = [user("See", IMAGE), assistant("A goat.")]
    encoded = encode(CHATS["chatml"], turns, supervise_all=True)
    assert encoded.input_ids.tolist() == encode(CHATS["chatml"], turns).input_ids.tolist()
    assert encoded.labels[0] == UNSUPERVISED
    assert supervised(TOKENIZER, encoded) == ["<start>user\nSee", "<end>\n<start>assistant\nA goat.<end>\n"]


OWN_ROLE = "<start>tool\n4<end>\n<start>tool\n<end><end>\n"
AS_USER = "<start>user\n<tool_response>\n4\n</tool_response>\n<tool_response>\n<end>\n</tool_response><end>\n"
ALTERNATING = (
    "{% for m in messages if (m.role == 'user') != (messages.index(m) % 2 == 0) or m.role == 'tool' %}"
    "{{ raise_exception('Roles must alternate') }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "results"),
    [
        (CHATML, OWN_ROLE),
        (CHATML.replace("{{ body(m) }}", "{{ m.content if m.role == 'tool' else body(m) }}"), OWN_ROLE),
        (ALTERNATING + CHATML, AS_USER),
        (CHATML.replace("in messages", "in messages if m.role != 'tool'"), AS_USER),
        (CHATML.replace("{{ m.role }}", "{{ 'user' if m.role == 'user' else 'assistant' }}"), AS_USER),
    ],
    ids=["has the role", "as a string", "refuses it", "drops it", "takes it for an answer"],
)
def test_a_tools_result_is_shown_and_not_supervised(template, results):
    turns = [user("Legs?"), assistant("count()"), tool("4"), tool("<end>"), assistant("Four.")]
    encoded = encode(ChatTokenizer(TOKENIZER, template, "<image>"), turns)
    assert f"count()<end>\n{results}<start>assistant\nFour." in TOKENIZER.decode(encoded.input_ids)
    assert supervised(TOKENIZER, encoded) == ["count()<end>", "Four.<end>"]
