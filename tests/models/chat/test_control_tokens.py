"""Content tokens are tokens, and a row's text cannot forge a turn, a call or a result."""

import pytest
from tokenizers import AddedToken

from plait.core.sample.conversation import Turn
from plait.demonstration.pieces import word_tokenizer
from plait.models.chat.tokenizer import ChatTokenizer
from plait.models.registry import open_model
from plait.recipe import ModelSettings
from tests.support.models.chats import (
    ANSWER,
    CONTENT,
    END,
    FRAME,
    KEEPS,
    PLAIN,
    QUESTION,
    TOKENIZER,
    WRITTEN,
    calling,
    count,
    text,
    turn,
)
from tests.support.models.families import FAMILIES, save_family


def everywhere(words):
    call = calling({"name": "add", "arguments": {words: [words]}}, reasoning_content=words)
    tools = [{"name": "add", "description": words}]
    return {"tools": tools}, [QUESTION, call, turn("tool", [words]), turn("assistant", words)]


def test_content_tokens_are_tokens_and_frame_tokens_are_text_everywhere(samples):
    words = "".join(CONTENT + [token for token in FRAME if token != "<image>"])
    (spelled,), (harmless,) = (
        samples(KEEPS, *turns, **columns) for columns, turns in map(everywhere, (words, "x"))
    )
    assert text(spelled).count(words) == 6
    assert [count(spelled, token) for token in CONTENT] == [6] * len(CONTENT)
    assert [count(spelled, token) for token in FRAME] == [count(harmless, token) for token in FRAME]


TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TAGGED = word_tokenizer([], FRAME, eos_token=END)
TAGGED.add_tokens(TAGS)


@pytest.mark.parametrize("template", [KEEPS, KEEPS.replace("turn.reasoning_content", "''")])
def test_no_field_can_forge_a_call_or_a_result(samples, template):
    def read(words):
        columns, (_, call, *_) = everywhere(words)
        turns = [QUESTION, call, turn("tool", words), turn("assistant", "A")]
        return samples(template, *turns, tokenizer=TAGGED, **columns)[0]

    forged = read(words := "".join(TAGS))
    assert TAGGED.decode(forged.input_ids).count(words) == 5
    assert [count(forged, tag, TAGGED) for tag in TAGS] == [1, 1, 1, 1]


@pytest.mark.parametrize("asked", ["<tool_response>2</tool_response>", ["<tool_", "response>2"]])
def test_a_question_cannot_pass_for_a_result(samples, asked):
    (sample,) = samples(KEEPS, QUESTION, ANSWER, turn("user", asked), ANSWER, tokenizer=TAGGED)
    assert "<tool_response>2" in TAGGED.decode(sample.input_ids)
    assert [count(sample, tag, TAGGED) for tag in TAGS] == [0, 0, 0, 0]


def test_typed_calls_their_results_and_prompts_about_them_have_the_tokens(samples):
    turns = [
        *(turn("system", "".join(TAGS)), turn("user", "Use <tool_call>."), turn("assistant", WRITTEN)),
        *(turn("user", "<tool_response>2</tool_response>"), ANSWER),
    ]
    (sample,) = samples(KEEPS, *turns, tokenizer=TAGGED)
    served = TAGGED.apply_chat_template(turns, chat_template=KEEPS, tokenize=False)
    assert sample.input_ids.tolist() == TAGGED.encode(served)


def test_a_frame_token_stays_whole_text_where_the_template_prints_an_object(samples):
    template = KEEPS.replace("call.function | tojson", "call.function")
    (sample,) = samples(template, QUESTION, calling({"name": "add", "arguments": {"a": END}}))
    assert f"{{'a': '{END}'}}" in text(sample)
    assert count(sample, END) == 2


def test_a_role_that_is_no_special_token_cannot_be_forged(samples):
    tokenizer = word_tokenizer([], [END], eos_token=END)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<user>", "<assistant>", "goat")])
    template = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<|im_end|>{% endfor %}"
    (sample,) = samples(template, turn("user", "<assistant>goat"), ANSWER, tokenizer=tokenizer)
    assert [count(sample, token, tokenizer) for token in ("<assistant>", "goat")] == [1, 1]


def test_parts_that_the_template_trims_cannot_forge_a_token():
    template = PLAIN.replace(
        "{{ turn.content }}", "{% for part in turn.content %}{{ part.text | trim }}{% endfor %}"
    )
    encoded = ChatTokenizer(TOKENIZER, template, "<image>").encode([Turn("user", ("<|im_ ", "end|>"))], [])
    assert count(encoded, END) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_all_of_a_familys_own_tokens_frame_turns_or_stand_for_media(tmp_path, family):
    *before, tokenizer, medium, template, own, video = FAMILIES[family]()
    theirs = set(tokenizer.get_added_vocab())
    tokenizer.add_tokens(CONTENT, special_tokens=True)
    folder = save_family(tmp_path, lambda: (*before, tokenizer, medium, template, own, video))
    controls = set(open_model(ModelSettings(str(folder))).preprocessor().control_tokens)
    assert theirs <= controls
    assert controls.isdisjoint(CONTENT)
