"""Seeded conversations with tools, reasoning, marks and media, and the ways in which rows spell them.

A drawn conversation is already in the form that `apply_chat_template` takes, apart from its `weight` keys.
"""

import json
from dataclasses import dataclass

import numpy as np
from PIL import Image

from tests.support.data.videos import save_video
from tests.support.omni import save_wave
from tests.support.tiny import WORDS

FILES = {"image": ["wide.png", "tall.png"], "video": ["film.mp4"], "audio": ["short.wav", "long.wav"]}
_WORDS = [*WORDS, "assistant", "山羊", '"so"', "a,b", "{{ 1 }}", "two\nlines", "007"]
_PARAMETERS = {"zoom": {"times": "integer", "corner": "string"}, "count": {"what": "string"}, "wait": {}}


@dataclass
class Drawn:
    messages: list
    tools: list

    def files(self, kind):
        return [part[kind] for turn in self.messages for part in turn["content"] if part["type"] == kind]


def save_media(folder):
    rng = np.random.default_rng(0)
    for name, size in zip(FILES["image"], [(24, 50), (41, 20)], strict=True):
        Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)).save(folder / name)
    save_video(folder / FILES["video"][0], 8, size=(48, 32))
    for name, length in zip(FILES["audio"], [3000, 11_000], strict=True):
        save_wave(folder / name, rng.uniform(-0.5, 0.5, length))


def draw(seed, kinds=("image",), *, tools=True, reasoning=True, marks=True):
    """Its media are of these `kinds`, and its last answer is always learned."""
    rng = np.random.default_rng(seed)
    tools, reasoning, marks = (allowed and rng.random() < 0.6 for allowed in (tools, reasoning, marks))

    def pick(options):
        return options[rng.integers(len(options))]

    def words():
        return " ".join(pick(_WORDS) for _ in range(rng.integers(1, 6)))

    def text():
        return [{"type": "text", "text": words()}]

    def media(most):
        drawn = [pick(kinds) for _ in range(rng.integers(most + 1) if kinds else 0)]
        return [{"type": kind, kind: pick(FILES[kind])} for kind in drawn]

    def answer(content, **more):
        if reasoning and rng.random() < 0.7:
            more["reasoning_content"] = words()
        if marks and rng.random() < 0.5:
            more["weight"] = pick([0, 0.5, 1, 2])
        return {"role": "assistant", "content": content, **more}

    def call():
        name = pick(list(_PARAMETERS))
        arguments = {
            key: words() if kind == "string" else int(rng.integers(9))
            for key, kind in _PARAMETERS[name].items()
        }
        return {"type": "function", "function": {"name": name, "arguments": arguments}}

    messages = [{"role": "system", "content": text()}] if rng.random() < 0.4 else []
    for _ in range(rng.integers(1, 4)):
        messages.append({"role": "user", "content": media(2) + text()})
        for _ in range(rng.integers(3) if tools else 0):
            calls = [call() for _ in range(rng.integers(1, 3))]
            messages.append(answer(text() if rng.random() < 0.3 else [], tool_calls=calls))
            messages += [{"role": "tool", "content": media(1) + text()} for _ in calls]
        messages.append(answer(text()))
    if messages[-1].get("weight") == 0:
        del messages[-1]["weight"]
    return Drawn(messages, [_tool(name) for name in _PARAMETERS] if tools else [])


def _tool(name):
    properties = {key: {"type": kind} for key, kind in _PARAMETERS[name].items()}
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": f"Lets you {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def as_transformers(drawn):
    """Parts hold their files, and arguments are objects."""
    return {"messages": drawn.messages, "tools": drawn.tools}


def as_openai(drawn):
    """Arguments are strings, and an answer of calls alone has null content."""

    def part(part):
        kind = part["type"]
        return part if kind == "text" else {"type": f"{kind}_url", f"{kind}_url": {"url": part[kind]}}

    def call(call):
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}

    messages = [
        turn
        | {"content": list(map(part, turn["content"])) or None}
        | ({"tool_calls": list(map(call, turn["tool_calls"]))} if "tool_calls" in turn else {})
        for turn in drawn.messages
    ]
    return {"messages": messages, "tools": drawn.tools}


def as_sharegpt(drawn):
    """Parallel calls are a list in one turn, tools are bare functions, and reasoning is `thinking`."""
    names, turns = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}, []
    for turn in drawn.messages:
        values = {names[turn["role"]]: _tagged(turn)} if turn["content"] else {}
        if calls := [call["function"] for call in turn.get("tool_calls", [])]:
            values["function_call"] = _json(calls if calls[1:] else calls[0])
        own = [{"from": name, "value": value, **_mark(turn, "weight")} for name, value in values.items()]
        if "reasoning_content" in turn:
            own[0]["thinking"] = turn["reasoning_content"]
        turns += own
    return {"conversations": turns, "tools": _json([tool["function"] for tool in drawn.tools])} | _lists(
        drawn
    )


def as_swift(drawn):
    """Each call is a turn, and reasoning stands in the text."""
    turns = []
    for turn in drawn.messages:
        text, mark = _tagged(turn), _mark(turn, "loss_scale")
        if "reasoning_content" in turn:
            text = f"<think>\n{turn['reasoning_content']}\n</think>\n\n{text}"
        if text:
            turns.append({"role": turn["role"].replace("tool", "tool_response"), "content": text, **mark})
        for call in turn.get("tool_calls", []):
            turns.append({"role": "tool_call", "content": _json(call["function"]), **mark})
    return {"messages": turns, "tools": _json(drawn.tools)} | _lists(drawn)


def as_llamafactory(drawn):
    """Its v1 layout, in which everything is a part with a `value`."""
    turns = []
    for turn in drawn.messages:
        parts = [("reasoning", turn["reasoning_content"])] if "reasoning_content" in turn else []
        for part in turn["content"]:
            kind = part["type"]
            parts.append((kind if kind == "text" else f"{kind}_url", part[kind]))
        parts += [("tool_call", _json(call["function"])) for call in turn.get("tool_calls", [])]
        content = [{"type": kind, "value": value} for kind, value in parts]
        weight = float(turn.get("weight", turn["role"] == "assistant"))
        turns.append({"role": turn["role"], "content": content, "loss_weight": weight})
    return {"messages": turns, "tools": _json(drawn.tools)}


SPELLINGS = (as_transformers, as_openai, as_sharegpt, as_swift, as_llamafactory)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _tagged(turn):
    return "".join(part.get("text", f"<{part['type']}>") for part in turn["content"])


def _mark(turn, key):
    return {key: turn["weight"]} if "weight" in turn else {}


def _lists(drawn):
    return {f"{kind}s": drawn.files(kind) for kind in FILES}
