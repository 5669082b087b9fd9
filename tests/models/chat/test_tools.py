"""Tools, calls and results are written by the chat template."""

import copy
import json

import pytest

from plait.models.chat.template import one_template
from tests.support.models.chats import (
    ADD,
    ANSWER,
    END,
    KEEPS,
    OPEN,
    PLAIN,
    QUESTION,
    RESULT,
    STRIPS,
    TOKENIZER,
    WRITTEN,
    calling,
    count,
    learned,
    text,
    thought,
    turn,
)


@pytest.mark.parametrize(
    "call",
    [
        calling(ADD),
        calling(ADD | {"arguments": '{"a":1}'}, content=None),
        turn("assistant", tool_calls=json.dumps([ADD])),
        turn("assistant", function_call=ADD),
        turn("assistant", tool_call=ADD),
        turn("assistant", toolCalls=[ADD]),
        turn("function_call", json.dumps(ADD)),
        turn("function_call", [ADD]),
        turn("function_call", f"<tool_call>\n{json.dumps(ADD)}\n</tool_call>"),
        turn("tool_call", str(ADD)),
        turn("tool_call", {"name": "add", "parameters": '{"a": 1}'}),
        turn("assistant", [{"type": "tool_call", "value": json.dumps(ADD)}]),
        turn("assistant", [{"type": "tool_use", "id": "7", "name": "add", "input": {"a": 1}}]),
    ],
)
def test_every_spelling_of_a_call_is_written_by_the_template(samples, call):
    assert learned(samples(KEEPS, QUESTION, call, RESULT, ANSWER)) == [[WRITTEN + END, f"A{END}"]]


@pytest.mark.parametrize(
    "tools",
    [
        [{"type": "function", "function": {"name": "add"}}],
        [{"type": "function", "name": "add"}],
        '[{"name": "add"}]',
        ['{"name": "add"}'],
        {"name": "add"},
    ],
)
def test_every_spelling_of_tools_is_written_by_the_template(samples, tools):
    (sample,) = samples(KEEPS, QUESTION, ANSWER, tools=tools)
    offered = '{"type": "function", "function": {"name": "add"}}'
    assert text(sample) == f"{OPEN}tools\n{offered}{END}\n{OPEN}user\nQ{END}\n{OPEN}assistant\nA{END}\n"


@pytest.mark.parametrize("nothing", [None, "", "[]", "{}", "null"])
def test_an_empty_column_offers_no_tools(samples, nothing):
    (sample,) = samples(KEEPS, QUESTION, ANSWER | {"tool_calls": nothing}, tools=nothing)
    assert text(sample) == f"{OPEN}user\nQ{END}\n{OPEN}assistant\nA{END}\n"


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "add"}}]])
def test_a_models_template_for_tools_is_taken_as_transformers_takes_it(samples, tools):
    named, stock = {"default": f"\n{PLAIN} \n", "tool_use": KEEPS}, copy.deepcopy(TOKENIZER)
    stock.chat_template = named
    (sample,) = samples(one_template(named), QUESTION, ANSWER, tools=tools)
    assert text(sample) == stock.apply_chat_template([QUESTION, ANSWER], tools=tools, tokenize=False)


def test_a_flag_is_no_call(samples):
    assert learned(samples(KEEPS, QUESTION, ANSWER | {"tool_call": False})) == [[f"A{END}"]]


def test_a_first_question_may_hold_the_tools(samples):
    (own,), (of_row,) = (
        samples(KEEPS, QUESTION | {"tools": [ADD]}, ANSWER),
        samples(KEEPS, QUESTION, ANSWER, tools=[ADD]),
    )
    assert text(own) == text(of_row)


def test_the_template_is_told_who_speaks(samples):
    template = PLAIN.replace("{{ turn.content }}", "{{ turn.name + ': ' if turn.name }}{{ turn.content }}")
    (sample,) = samples(template, QUESTION | {"name": f"Ann{END}"}, ANSWER)
    assert text(sample).startswith(f"{OPEN}user\nAnn{END}: Q")
    assert count(sample, END) == 2


def test_reasoning_may_come_before_a_calls_json(samples):
    call = turn("function_call", thought("why") + json.dumps(ADD))
    assert learned(samples(STRIPS, QUESTION, call)) == [[thought("why") + WRITTEN + END]]


def test_a_template_that_knows_no_tools_gets_them_as_typed(samples):
    turns = [turn("system", "S"), QUESTION, turn("function_call", "add(1)"), RESULT, calling(ADD, ADD)]
    (sample,) = samples(PLAIN, *turns, tools="add(a)")
    assert text(sample).startswith(f"{OPEN}system\nS\n\nadd(a){END}")
    assert learned([sample]) == [[f"add(1){END}", f"{json.dumps(ADD)}\n{json.dumps(ADD)}{END}"]]


def test_a_template_may_need_ids_and_arguments_as_a_string(samples):
    template = PLAIN.replace(
        "{{ turn.content }}",
        "{{ turn.tool_call_id + ':' if turn.role == 'tool' }}{{ turn.content }}"
        "{% for call in turn.tool_calls %}"
        "{{ call.id + call.function.name + call.function.arguments }}{% endfor %}",
    )
    (sample,) = samples(template, QUESTION, calling(ADD, ADD), RESULT, RESULT, ANSWER)
    assert learned([sample])[0][0] == f'call00001add{{"a": 1}}call00002add{{"a": 1}}{END}'
    assert "tool\ncall00002:2" in text(sample)
    own = turn("assistant", tool_calls=[{"id": "x7", "function": ADD}])
    (sample,) = samples(template, QUESTION, own, RESULT | {"tool_call_id": "x7"}, ANSWER)
    assert f'x7add{{"a": 1}}{END}{OPEN}tool\nx7:2' in text(sample)
