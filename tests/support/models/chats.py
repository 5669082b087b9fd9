"""Turns, templates and a tokenizer for the tests of chat templates."""

from plait.demonstration.pieces import word_tokenizer
from tests.models.chat.test_chat import supervised
from tests.support.models.templates import agent_template

END, OPEN = "<|im_end|>", "<|im_start|>"
CONTENT = ["<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<ref>", "</box>", "<|action_7|>"]
FRAME = [OPEN, END, "<|endoftext|>", "<image>", "<|vision_start|>", "<|audio_bos|>", "<row_1_col_2>"]
TOKENIZER = word_tokenizer([], [*FRAME, *CONTENT, "<tool_call>", "<think>"], eos_token=END)
KEEPS, STRIPS, PROMPTS = map(agent_template, ("keeps", "strips", "prompts"))
PLAIN = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
ADD = {"name": "add", "arguments": {"a": 1}}
WRITTEN = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def calling(*functions, **more):
    return turn("assistant", tool_calls=[{"function": each} for each in functions], **more)


QUESTION, RESULT, ANSWER = turn("user", "Q"), turn("tool", "2"), turn("assistant", "A")
TWO_THOUGHTS = [
    *(QUESTION, turn("assistant", "One.", reasoning_content="first")),
    *(turn("user", "And?"), turn("assistant", "Two.", thinking="second")),
]


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def learned(samples):
    return [supervised(TOKENIZER, sample) for sample in samples]


def text(sample):
    return TOKENIZER.decode(sample.input_ids)


def count(sample, token, tokenizer=TOKENIZER):
    return sample.input_ids.tolist().count(tokenizer.convert_tokens_to_ids(token))
