"""Drawn conversations in every family and spelling, against the stock chat template and processor."""

import json
import re
import shutil
from itertools import groupby

import numpy as np
import pytest
import soundfile
import transformers
from PIL import Image

import plait
from plait.core.sample.preprocessor import UNSUPERVISED
from plait.data.samples import SampleReader
from plait.models.registry import open_model
from plait.recipe import ModelSettings, load_recipe
from tests.support.data.opening import open_path
from tests.support.models.conversations import SPELLINGS, Drawn, as_openai, as_transformers, draw, save_media
from tests.support.models.families import FAMILIES, save_family
from tests.support.models.templates import HABITS, agent_template
from tests.support.runs import train_here
from tests.support.tiny import recipe

END = "<|im_end|>"
_QWEN = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
MARKERS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), _QWEN),
    **{name: {"image": "<image>", "video": "<video>"} for name in ("llava_onevision", "smolvlm")},
    "gemma3": {"image": "<start_of_image>"},
    "internvl": {"image": "<IMG_CONTEXT>", "video": "<video>"},
    "llava": {"image": "<image>"},
    "qwen2_audio": {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"},
}
SEEDS = [range(4), pytest.param(range(4, 40), marks=pytest.mark.slow)]


class Stock:
    """What transformers makes of messages. Which frames a video shows is tested elsewhere, and is given."""

    def __init__(self, model, template, folder):
        self.processor, self.folder = transformers.AutoProcessor.from_pretrained(model), folder
        self.tokenizer, self.template = self.processor.tokenizer, template or self.processor.chat_template
        self.video_info = None

    def take_sizes_from(self, sample):
        self.video_info = next(
            (item.video_info for item in sample.items.get("vision", ()) if item.video_info), None
        )

    def text(self, messages, tools, prompt=False):
        options = {"tools": tools or None, "add_generation_prompt": prompt}
        return self.processor.apply_chat_template(messages, chat_template=self.template, **options)

    def ids(self, text, messages):
        files, media = Drawn(messages, []).files, {}
        if files("image"):
            media["images"] = [[Image.open(self.folder / name) for name in files("image")]]
        if files("audio"):
            media["audio"] = [soundfile.read(self.folder / name)[0] for name in files("audio")]
            media["sampling_rate"] = 16_000
        if count := len(files("video")):
            film = self.video_info
            frames = np.zeros((len(film.frames), *film.size[::-1], 3), np.uint8)
            facts = {"duration": film.seconds, "frames_indices": list(film.frames)}
            metadata = [transformers.video_utils.VideoMetadata(film.length, film.rate, **facts)] * count
            media |= {"videos": [[frames] * count], "video_metadata": metadata, "do_sample_frames": False}
        return self.processor(text=text, return_tensors="pt", **media)["input_ids"][0].tolist()


class StockOfComposed:
    """A composed model has only its backbone's tokenizer, whose template takes strings."""

    def __init__(self, source):
        self.tokenizer, self.rows = source.tokenizer, []

    def take_sizes_from(self, sample):
        self.rows = [stop - start for start, stop in sample.media]

    def text(self, messages, tools, prompt=False):
        strings = [
            turn | {"content": "".join(part.get("text", "<|image|>") for part in turn["content"])}
            for turn in messages
        ]
        options = {"tools": tools or None, "add_generation_prompt": prompt}
        return self.tokenizer.apply_chat_template(strings, tokenize=False, **options)

    def ids(self, text, messages):
        rows = iter(self.rows)
        return self.tokenizer.encode(re.sub(r"<\|image\|>", lambda found: found[0] * next(rows), text))


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    save_media(folder := tmp_path_factory.mktemp("media"))
    return folder


def read(source, rows, media, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    reader = SampleReader(open_path(path, media), source.preprocessor(), max_length=100_000)
    return [reader.samples(index) for index in range(len(rows))]


def learned(sample, tokenizer):
    """Each run of labels: the tokens before it, its text and its weights."""
    weights = np.ones(len(sample.labels)) if sample.weights is None else sample.weights
    for is_learned, run in groupby(range(len(weights)), lambda at: sample.labels[at] != UNSUPERVISED):
        if is_learned:
            places = list(run)
            assert sample.labels[places].tolist() == sample.input_ids[places].tolist()
            yield (
                sample.input_ids[: places[0]].tolist(),
                tokenizer.decode(sample.labels[places]),
                {*weights[places]},
            )


def assert_as_served(samples, drawn, stock):
    messages, tools = drawn.messages, drawn.tools
    stock.take_sizes_from(samples[-1])
    answers = [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
    chats = [stock.ids(stock.text(messages[: at + 1], tools), messages[: at + 1]) for at in answers]
    assert all(sample.input_ids.tolist() in chats for sample in samples)
    assert samples[-1].input_ids.tolist() == chats[-1]

    runs = [run for sample in samples for run in learned(sample, stock.tokenizer)]
    runs.sort(key=lambda run: run[0].count(stock.tokenizer.convert_tokens_to_ids(END)))
    wanted = [at for at in answers if messages[at].get("weight", 1)]
    for at, (before, text, weights) in zip(wanted, runs, strict=True):
        prompt, chat = stock.text(messages[:at], tools, prompt=True), stock.text(messages[: at + 1], tools)
        answer = chat.removeprefix(prompt).removesuffix("\n")
        assert answer.endswith(END)
        # An empty block is learned only where the template writes one.
        assert text in (answer, answer.removeprefix("<think>\n\n</think>\n\n"))
        assert weights == {messages[at].get("weight", 1)}
        assert without_repeats(before) == without_repeats(stock.ids(prompt, messages[:at]))


def without_repeats(ids):
    """LLaVA-OneVision gives an image fewer tokens once its chat has a second one."""
    return [token for token, _ in groupby(ids)]


def assert_every_spelling_as_served(source, stock, conversations, media, tmp_path):
    first, *others = (read(source, list(map(spell, conversations)), media, tmp_path) for spell in SPELLINGS)
    for drawn, samples in zip(conversations, first, strict=True):
        assert_as_served(samples, drawn, stock)

    def outcome(rows):
        return [[(each.input_ids.tolist(), *learned(each, stock.tokenizer)) for each in row] for row in rows]

    for spell, rows in zip(SPELLINGS[1:], others, strict=True):
        assert outcome(rows) == outcome(first), spell.__name__


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_learns_each_answer_as_it_is_served(released, media, tmp_path, family, habit, seeds):
    template = agent_template(habit, **MARKERS[family])
    source = open_model(ModelSettings(str(released / family), chat_template=template))
    conversations = [draw([seed, *f"{family}{habit}".encode()], list(MARKERS[family])) for seed in seeds]
    stock = Stock(released / family, template, media)
    assert_every_spelling_as_served(source, stock, conversations, media, tmp_path)


def composed(omni, tmp_path, habit, **pieces):
    backbone = shutil.copytree(omni / "qwen3", tmp_path / "backbone")
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
    tokenizer.add_tokens(["<|im_start|>", END], special_tokens=True)
    tokenizer.save_pretrained(backbone)
    model = {"backbone": str(backbone), "chat_template": agent_template(habit), **pieces}
    return open_model(load_recipe({"model": model, "data": {"path": "rows.jsonl"}, "output": "run"}).model)


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("habit", HABITS)
def test_a_composed_model_learns_each_answer_as_it_is_served(omni, media, tmp_path, habit, seeds):
    source = composed(omni, tmp_path, habit, encoders={"vision": str(omni / "siglip")})
    conversations = [draw([seed, *habit.encode()]) for seed in seeds]
    assert_every_spelling_as_served(source, StockOfComposed(source), conversations, media, tmp_path)


def test_a_drawing_after_stripped_reasoning_is_learned_once(omni, media, tmp_path):
    source = composed(omni, tmp_path, "strips", generators={"image": str(omni / "epsilon")})
    turns = [
        {"role": "user", "content": "Draw."},
        {"role": "assistant", "content": "<image>", "thinking": "So."},
    ]
    (samples,) = read(source, [{"messages": turns * 2, "images": ["wide.png", "tall.png"]}], media, tmp_path)
    drawings = [
        [
            (each.weight_of(item), each.labels[item.start - 1] != UNSUPERVISED)
            for item in each.items["image_generator"]
        ]
        for each in samples
    ]
    assert drawings == [[(1, True)], [(0, False), (1, True)]]


def test_a_trained_model_is_prompted_as_it_was_trained_and_prints_its_box_tokens(tmp_path):
    *before, tokenizer, medium, _, own, video = FAMILIES["qwen3_vl"]()
    tokenizer.add_tokens(["<|box_start|>", "<|box_end|>"], special_tokens=True)
    template, text = agent_template("prompts", **_QWEN), {"vocab_size": len(tokenizer)}
    save_family(tmp_path / "base", lambda: (*before, tokenizer, medium, template, own, video), text)
    box = {"role": "assistant", "content": "<|box_start|>4<|box_end|>", "reasoning_content": "red"}
    question, tools = {"role": "user", "content": "goat"}, [{"name": "zoom"}]
    rows = [{"messages": [question, box] * 2}, {"messages": [question, box], "tools": tools}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = recipe(tmp_path, tmp_path / "run", "rows", "base")
    settings["train"] |= {"optimizer": "adamw", "lr": 0.01, "steps": 40, "global_batch": 2}
    train_here(load_recipe(settings))

    model = plait.load(tmp_path / "run")
    served = transformers.AutoProcessor.from_pretrained(tmp_path / "run/model").apply_chat_template(
        [question], tools=[{"type": "function", "function": tools[0]}], add_generation_prompt=True
    )
    assert tokenizer.decode(model.prepare({"messages": [question], "tools": tools})["input_ids"][0]) == served
    assert plait.generate(model, "goat") == "red\n</think>\n\n<|box_start|>4<|box_end|>"


def as_text(drawn):
    """With tools, calls and reasoning in the text, for a template that has no place for them."""
    messages = [turn | {"content": list(turn["content"])} for turn in drawn.messages]
    if drawn.tools and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": []})
    for turn in (turn for turn in messages if turn["role"] in ("system", "assistant")):
        is_system = turn["role"] == "system"
        listed = [call["function"] for call in turn.pop("tool_calls", [])]
        listed += [drawn.tools] * bool(is_system and drawn.tools)
        lines = [part["text"] for part in turn["content"]]
        lines += [json.dumps(each, ensure_ascii=False) for each in listed]
        thought = turn.pop("reasoning_content", None)
        text = f"<think>\n{thought}\n</think>\n\n" * bool(thought) + ("\n\n" if is_system else "\n").join(
            lines
        )
        turn["content"] = [{"type": "text", "text": text}]
    return Drawn(messages, [])


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("spell", [as_transformers, as_openai])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_template_that_knows_no_tools_or_reasoning_is_given_text(
    released, media, tmp_path, family, spell, seeds
):
    source, stock = open_model(ModelSettings(str(released / family))), Stock(released / family, None, media)
    conversations = [draw([seed, *family.encode()], list(MARKERS[family])) for seed in seeds]
    rows = read(source, list(map(spell, conversations)), media, tmp_path)
    for drawn, samples in zip(conversations, rows, strict=True):
        assert len(samples) == 1
        assert_as_served(samples, as_text(drawn), stock)
