"""Chat templates that know tools and reasoning, each with a habit of some released model's."""

_TOOLS = (
    "{% if tools %}<|im_start|>tools{% for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endif %}"
)
_CALLS = (
    "{% for call in turn.tool_calls or [] %}{{ '\\n' if words or not loop.first }}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
)
_LAST_QUESTION = (
    "{% set last = namespace(question=0) %}{% for turn in messages %}"
    "{% if turn.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}"
)
_TAKE_APART = (
    "{% set thought = turn.reasoning_content or '' %}{% if '</think>' in words %}"
    "{% set thought = words.split('</think>')[0].split('<think>')[-1].strip() %}"
    "{% set words = words.split('</think>')[-1].lstrip() %}{% endif %}"
)
_THOUGHT = "{{ '<think>\\n' + thought + '\\n</think>\\n\\n' }}"
_REASONING = {
    # Writes every answer's reasoning.
    "keeps": _TAKE_APART + "{% if thought %}" + _THOUGHT + "{% endif %}",
    # As Qwen3's: only since the last question, and the last answer always has a block.
    "strips": _TAKE_APART
    + "{% if loop.index0 > last.question and (thought or loop.last) %}"
    + _THOUGHT
    + "{% endif %}",
    # As the Thinking models': the same, and the generation prompt opens the block.
    "prompts": _TAKE_APART + "{% if loop.index0 > last.question %}" + _THOUGHT + "{% endif %}",
}
HABITS = tuple(_REASONING)


def agent_template(habit, image="<image>", video="<video>", audio="<audio>"):
    """In ChatML. It writes a medium as given, and parallel calls' results in one user's turn."""
    markers = {"image": image, "video": video, "audio": audio}
    opening = "<think>\\n" * (habit == "prompts")
    return (
        "{% macro said(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content %}"
        + "{{ part.text if part.type == 'text' else "
        + repr(markers)
        + "[part.type] }}"
        + "{% endfor %}{% endif %}{% endmacro %}"
        + _TOOLS
        + _LAST_QUESTION
        + "{% for turn in messages %}{% set words = said(turn.content) %}{% if turn.role == 'tool' %}"
        + "{{ '<|im_start|>user\\n' if loop.previtem.role != 'tool' }}"
        + "<tool_response>{{ words }}</tool_response>"
        + "{{ '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' }}"
        + "{% elif turn.role == 'assistant' %}{{ '<|im_start|>assistant\\n' }}"
        + _REASONING[habit]
        + "{{ words }}"
        + _CALLS
        + "{{ '<|im_end|>\\n' }}"
        + "{% else %}{{ '<|im_start|>' + turn.role + '\\n' + words + '<|im_end|>\\n' }}"
        + "{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n"
        + opening
        + "' }}"
        + "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}{% endif %}"
    )
