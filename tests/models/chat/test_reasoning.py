"""Each answer is learned with its reasoning, after the prompt that it is served with."""

import pytest

from plait.core.errors import RowError
from tests.support.models.chats import (
    ANSWER,
    END,
    KEEPS,
    OPEN,
    PLAIN,
    PROMPTS,
    QUESTION,
    STRIPS,
    TWO_THOUGHTS,
    learned,
    text,
    thought,
    turn,
)


@pytest.mark.parametrize("template", [KEEPS, STRIPS, PLAIN])
def test_a_marked_part_is_not_taken_for_the_same_words_in_the_reasoning(samples, template):
    parts = [{"type": "text", "text": "in ", "train": False}, {"type": "text", "text": "fields"}]
    (sample,) = samples(template, QUESTION, turn("assistant", parts, reasoning_content="in fields"))
    assert learned([sample]) == [[thought("in fields"), f"fields{END}"]]


def test_stripped_reasoning_is_learned_in_a_sample_that_ends_with_it(samples):
    first, second = samples(STRIPS, *TWO_THOUGHTS)
    assert learned([first, second]) == [[f"{thought('first')}One.{END}"], [f"{thought('second')}Two.{END}"]]
    assert f"{OPEN}assistant\nOne.{END}" in text(second)
    assert (first.continues, second.continues) == (False, True)


@pytest.mark.parametrize("template", [KEEPS, PLAIN])
def test_reasoning_that_is_kept_needs_one_sample(samples, template):
    expected = [f"{thought('first')}One.{END}", f"{thought('second')}Two.{END}"]
    assert learned(samples(template, *TWO_THOUGHTS)) == [expected]


def test_what_the_generation_prompt_holds_is_not_learned(samples):
    expected = [[f"first\n</think>\n\nOne.{END}"], [f"second\n</think>\n\nTwo.{END}"]]
    assert learned(samples(PROMPTS, *TWO_THOUGHTS)) == expected
    switched_off = samples(STRIPS, QUESTION, ANSWER, chat_template_kwargs={"enable_thinking": False})
    assert learned(switched_off) == [[f"A{END}"]]
    assert learned(samples(STRIPS, QUESTION, ANSWER, enable_thinking="False")) == [[f"A{END}"]]
    assert learned(samples(STRIPS, QUESTION, ANSWER)) == [[f"{thought('')}A{END}"]]


def test_reasoning_is_learned_where_thinking_is_off_by_default(samples):
    template = STRIPS.replace("enable_thinking is false", "enable_thinking is not true")
    assert learned(samples(template, *TWO_THOUGHTS[:2])) == [[f"{thought('first')}One.{END}"]]
    assert learned(samples(template, QUESTION, ANSWER)) == [[f"A{END}"]]


def test_stripped_reasoning_under_each_way_of_supervising(samples):
    assert learned(samples(STRIPS, *TWO_THOUGHTS, supervise="last")) == [[f"{thought('second')}Two.{END}"]]
    first, whole = learned(samples(STRIPS, *TWO_THOUGHTS, supervise="all"))
    assert first == [f"{thought('first')}One.{END}"]
    assert whole == [
        f"{OPEN}user\nQ{END}\n{OPEN}assistant\n",
        f"\n{OPEN}user\nAnd?{END}\n{OPEN}assistant\n{thought('second')}Two.{END}\n",
    ]


def test_a_last_question_or_a_limit_does_not_cost_the_earlier_answer(samples):
    first = [[f"{thought('first')}One.{END}"]]
    assert learned(samples(STRIPS, *TWO_THOUGHTS[:3])) == first
    long = [*TWO_THOUGHTS[:2], turn("user", "And?" * 30), ANSWER]
    assert learned(samples(STRIPS, *long, limit=(80, "truncate"))) == first
    with pytest.raises(RowError, match=r"more than data\.max_length"):
        samples(STRIPS, *long, limit=(80,))


def test_inline_reasoning_goes_to_a_template_that_takes_it_only_beside_the_answer(samples):
    template = PLAIN.replace(
        "{{ turn.content }}", "{{ '(' + turn.thinking + ')' if turn.thinking }}{{ turn.content }}"
    )
    assert learned(samples(template, QUESTION, turn("assistant", "<think>so</think> A"))) == [[f"(so)A{END}"]]


def test_an_answer_is_learned_after_its_own_prompt_where_the_system_prompt_moves(samples):
    template = (
        "{% for turn in messages if turn.role != 'system' %}{% if turn.role == 'user' %}"
        "{{ messages[0].content + ' ' if messages[0].role == 'system' and loop.revindex < 3 }}"
        "{{ turn.content }} >{% else %}{{ turn.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    both = samples(template, turn("system", "S"), QUESTION, ANSWER, turn("user", "R"), turn("assistant", "B"))
    assert list(map(text, both)) == [f"S Q >A{END}", f"Q >A{END}S R >B{END}"]
    assert learned(both) == [[f"A{END}"], [f"B{END}"]]
