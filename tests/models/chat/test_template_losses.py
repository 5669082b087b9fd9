"""What a chat template drops, or cannot be given, rejects the row."""

import pytest

from plait.core.errors import RowError
from tests.support.models.chats import (
    ADD,
    ANSWER,
    KEEPS,
    PLAIN,
    QUESTION,
    RESULT,
    TWO_THOUGHTS,
    calling,
    turn,
)

_AGENT = [
    *(turn("system", "Answer every question as briefly as you can, and use the tools."), QUESTION),
    *(calling(ADD, ADD, content="So."), RESULT, RESULT, ANSWER),
    *(turn("system", "Q"), QUESTION, ANSWER),
]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("{% else %}{{ '<|im", "{% elif turn.role == 'user' or loop.first %}{{ '<|im", "not the first"),
        ("turn.role + '\\n' + words", "turn.role + '\\n' + words[:50]", "text of a system turn"),
        ("tool in tools", "tool in tools[:1]", "drops a tool$"),
        ("turn.tool_calls or []", "(turn.tool_calls or [])[:1]", "drops a tool call"),
        ("{{ words }}</tool", "{{ words if loop.previtem.role != 'tool' }}</tool", "text of a tool's result"),
        ("{{ words }}{% for call", "{{ words if not turn.tool_calls }}{% for call", "rewrites an answer"),
    ],
    ids=["late system turn", "cut text", "tool", "call", "result", "text beside a call"],
)
def test_whatever_the_template_drops_rejects_the_row(samples, old, new, reason):
    tools = [{"name": "add"}, {"name": "sub"}]
    assert samples(KEEPS, *_AGENT, tools=tools)
    with pytest.raises(RowError, match=reason):
        samples(KEEPS.replace(old, new), *_AGENT, tools=tools)


def test_a_template_that_drops_a_tools_parameters_rejects_the_row(samples):
    schema = {"type": "object", "properties": {"left": {"type": "integer"}}, "required": ["left"]}
    tools, named = (
        [{"name": "add", "parameters": schema}],
        KEEPS.replace("tool | tojson", "tool.function.name"),
    )
    assert samples(KEEPS, *_AGENT, tools=tools)
    assert samples(named, *_AGENT, tools=[{"name": "add"}])
    with pytest.raises(RowError, match="drops a tool's parameters"):
        samples(named, *_AGENT, tools=tools)


@pytest.mark.parametrize("at", range(3))
def test_words_that_the_template_cuts_from_within_a_text_reject_the_row(samples, at):
    template = PLAIN.replace("turn.content", "turn.content | replace('aside', '') | replace('/no_think', '')")
    turns = [turn("system", "Be /no_think brief."), QUESTION, ANSWER]
    assert samples(template, *turns)
    turns[at] = turns[at] | {"content": "An aside here."}
    with pytest.raises(RowError, match="drops text of"):
        samples(template, *turns)


@pytest.mark.parametrize("words", ["Speak French.", "Q", "user"])
def test_a_dropped_system_turn_is_noticed_though_its_words_stand_elsewhere(samples, words):
    template = PLAIN.replace("in messages", "in messages if turn.role != 'system'")
    with pytest.raises(RowError, match="drops a system turn that is not the first"):
        samples(template, QUESTION, ANSWER, turn("system", words), turn("user", "Q Q"), ANSWER)


@pytest.mark.parametrize("last", [ANSWER, TWO_THOUGHTS[-1]])
def test_reasoning_that_the_template_never_writes_rejects_the_row(samples, last):
    template = PLAIN.replace("turn.content", "turn.content.split('</think>')[-1]")
    with pytest.raises(RowError, match="drops an answer's reasoning"):
        samples(template, *TWO_THOUGHTS[:3], last)


@pytest.mark.parametrize(
    ("turns", "columns", "reason"),
    [
        ([turn("function_call", "add(1)")], {}, "a tool call is not JSON"),
        ([calling(ADD | {"arguments": '{"a": '})], {}, "a tool call is not JSON"),
        ([ANSWER], {"tools": "add(a)"}, "'tools' is not a JSON list"),
        ([ANSWER | {"thinking": "a", "reasoning_content": "b"}], {}, "given twice"),
        ([turn("assistant", "<think>a</think>A", thinking="b")], {}, "differ; keep one"),
        ([ANSWER | {"thinking": 3}], {}, "'thinking' is a number"),
        ([QUESTION | {"thinking": "a"}, ANSWER], {}, "only an assistant's turn may hold reasoning"),
        ([calling(ADD | {"arguments": '{"a": "\\ud83d"}'})], {}, "lone surrogate"),
        ([ANSWER], {"chat_template_kwargs": ["a"]}, "is a list, not an object"),
        ([ANSWER], {"chat_template_kwargs": {"continue_final_message": True}}, "cannot set"),
    ],
)
def test_what_the_template_cannot_be_given_rejects_the_row(samples, turns, columns, reason):
    with pytest.raises(RowError, match=reason):
        samples(KEEPS, QUESTION, *turns, **columns)
