"""The same rows give the same tokens, labels, pixels and sound, however they are saved."""

import json
from itertools import accumulate

import numpy as np
import pytest

from plait.core.sample.conversation import AudioSlot, Conversation, ImageSlot, Turn
from plait.data.samples import SampleReader, lay_out, payloads
from plait.models.registry import open_model
from plait.recipe import load_recipe
from tests.data.saving import (
    CONTAINERS,
    as_csv,
    as_jsonl,
    as_parquet,
    as_tar,
    below,
    gzipped,
    in_base64,
    picture,
    recording,
    save,
    saved_to_disk,
    sound,
)
from tests.support import omni as pieces
from tests.support.data.opening import open_path

PICTURES = {f"{at}.png": picture(at, (24 + 16 * at, 20)) for at in range(3)}
SOUNDS = {f"{at}.wav": sound(at, 4000 * (at + 1)) for at in range(3)}
MEDIA = PICTURES | {name: recording(samples) for name, samples in SOUNDS.items()}

# Each row's images, and its questions and answers.
CHATS = [
    (["0.png"], [("Which animal?", 'A goat, "né" 猫.')]),
    (["2.png", "1.png"], [("What changed;\nand why?", "the door"), ("How many?", "04")]),
    ([], [("left or exit", "exit")]),
]
TEXTS = ['A red kite, "high".', "007", "né 猫\nfour; left"]
CAPTIONS, TRANSCRIPTS = list(zip(PICTURES, TEXTS, strict=True)), list(zip(SOUNDS, TEXTS, strict=True))
# A text, an image, and the text after it.
PAGES = [("A goat.", "1.png", "It grazes."), ("né 猫", "0.png", "four, left")]
LINES = ["A goat, and a kite.", '"red" <image> 猫', "007"]


def turns(images, pairs, tag="<image>", keys=("role", "content"), roles=("user", "assistant")):
    said = [text for pair in pairs for text in pair]
    said[0] = "".join(tag.format(name) for name in images) + said[0]
    return [dict(zip(keys, (roles[at % 2], text), strict=True)) for at, text in enumerate(said)]


def llava(images, pairs):
    said = turns(images, pairs, keys=("from", "value"), roles=("human", "gpt"))
    return {"id": "7", **({"image": images} if images else {}), "conversations": said}


def parts(images, pairs, part):
    said = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns([], pairs)]
    said[0]["content"][:0] = map(part, images)
    return said


def last_of(pairs, question, answer):
    return {question: pairs[-1][0], answer: pairs[-1][1], "history": [list(pair) for pair in pairs[:-1]]}


def paired(pairs, *keys):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def held(name):
    return {"bytes": MEDIA[name], "path": None}


def data_uri(name):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(MEDIA[name])}"}}


def input_audio(name, text):
    part = {"type": "input_audio", "input_audio": {"data": in_base64(MEDIA[name]), "format": "wav"}}
    return {"messages": parts([name], [("", text)], lambda _: part)}


def mmc4(before, name, after):
    return {"text_list": [before, after], "image_info": [{"image_name": name, "matched_text_index": 1}]}


CHAT_LAYOUTS = {
    "LLaVA": llava,
    "ms-swift": lambda images, pairs: {"messages": turns(images, pairs), "images": images},
    "no placeholders": lambda images, pairs: {"messages": turns([], pairs), "images": images},
    "Qwen": lambda images, pairs: {"messages": turns(images, pairs, "<img>{}</img>")},
    "Alpaca": lambda images, pairs: {
        **last_of(pairs, "instruction", "output"),
        "input": "",
        "images": images,
    },
    "query": lambda images, pairs: {**last_of(pairs, "query", "response"), "images": images},
    "conversation": lambda images, pairs: {
        "conversation": paired(pairs, "human", "assistant"),
        "images": images,
    },
    "cauldron": lambda images, pairs: {"images": images, "texts": paired(pairs, "user", "assistant")},
    "OpenAI": lambda images, pairs: {"messages": parts(images, pairs, data_uri)},
    "inline paths": lambda images, pairs: {
        "messages": parts(images, pairs, lambda name: {"type": "image", "path": name})
    },
    "TRL": lambda images, pairs: {
        "messages": parts(images, pairs, lambda _: {"type": "image"}),
        "images": images,
    },
    "TRL's completion": lambda images, pairs: {
        "prompt": turns([], pairs)[:-1],
        "completion": turns([], pairs)[-1:],
        "images": images,
    },
}
# Which rows they are, and those rows as a layout spells them. Every container holds each.
LAYOUTS = {
    **{name: ("chats", [layout(*chat) for chat in CHATS]) for name, layout in CHAT_LAYOUTS.items()},
    "imagefolder": ("captions", [{"file_name": name, "caption": text} for name, text in CAPTIONS]),
    "captions as LLaVA": ("captions", [llava([name], [("", text)]) for name, text in CAPTIONS]),
    "audiofolder": ("speech", [{"file_name": name, "transcription": text} for name, text in TRANSCRIPTS]),
    "NeMo": (
        "speech",
        [
            {"audio_filepath": name, "duration": len(SOUNDS[name]) / 16e3, "text": t}
            for name, t in TRANSCRIPTS
        ],
    ),
    "speech as ShareGPT": (
        "speech",
        [
            {"messages": turns([name], [("", text)], "<audio>"), "audios": [name]}
            for name, text in TRANSCRIPTS
        ],
    ),
    "input_audio": ("speech", [input_audio(*row) for row in TRANSCRIPTS]),
    "OBELICS": ("pages", [{"texts": [a, None, b], "images": [None, name, None]} for a, name, b in PAGES]),
    "MMC4": ("pages", [mmc4(*page) for page in PAGES]),
    "tagged text": ("pages", [{"text": f"{a}<image>{b}", "images": [name]} for a, name, b in PAGES]),
    "an assistant alone": (
        "pages",
        [
            {"messages": [{"role": "assistant", "content": f"{a}<image>{b}"}], "images": [n]}
            for a, n, b in PAGES
        ],
    ),
    "text": ("lines", [{"text": line} for line in LINES]),
}

CAULDRON = [
    {"images": [*map(held, names)], "texts": paired(pairs, "user", "assistant")} for names, pairs in CHATS
]
CHAT_FILES = {
    f"{at}.{ending}": content
    for at, (names, pairs) in enumerate(CHATS)
    for ending, content in [
        ("json", turns(names, pairs)),
        *((f"{n}.png", MEDIA[x]) for n, x in enumerate(names)),
    ]
}
RENAMED = [{"talk": turns(*chat, keys=("who", "said"), roles=("Q", "A")), "seen": chat[0]} for chat in CHATS]
INFO = {
    "file_name": "rows.json",
    "columns": {"messages": "talk", "images": "seen"},
    "tags": {"role_tag": "who", "content_tag": "said", "user_tag": "Q", "assistant_tag": "A"},
}
COCO = {
    "images": [{"id": 9 - at, "file_name": name} for at, name in enumerate(PICTURES)][::-1],
    "annotations": [{"id": at, "image_id": 9 - at, "caption": text} for at, text in enumerate(TEXTS)],
}
STARTS = accumulate((len(samples) / 16e3 for samples in SOUNDS.values()), initial=0)
SEGMENTS = [
    {"audio_filepath": "talk.wav", "offset": start, "duration": len(SOUNDS[name]) / 16e3, "answer": text}
    for start, (name, text) in zip(STARTS, TRANSCRIPTS, strict=False)
]
ARRAYS = [
    {"audio": {"array": (SOUNDS[name] / 32768).tolist(), "sampling_rate": 16_000}, "sentence": text}
    for name, text in TRANSCRIPTS
]


def bundles(rows, ending="txt", wrap=str):
    return {
        file: content
        for name, text in rows
        for file, content in ((name, MEDIA[name]), (f"{name[0]}.{ending}", wrap(text)))
    }


# Whole folders, which bring their own media.
FOLDERS = {
    "hub parquet": ("chats", {"data/train-00000-of-00001.parquet": as_parquet(CAULDRON)}),
    "parquet shards": ("chats", {f"{at}.parquet": as_parquet([row]) for at, row in enumerate(CAULDRON)}),
    "save_to_disk": ("chats", saved_to_disk(CAULDRON)),
    "chats in a tar": ("chats", {"0.tar": as_tar(CHAT_FILES)}),
    "dataset_info.json": ("chats", {"rows.json": RENAMED, "dataset_info.json": {"mine": INFO}, **PICTURES}),
    "COCO": ("captions", {"annotations/captions_train2017.json": COCO, **below("train2017", PICTURES)}),
    "metadata.csv": (
        "captions",
        below("train", {"metadata.csv": as_csv(LAYOUTS["imagefolder"][1]), **PICTURES}),
    ),
    "text beside images": ("captions", bundles(CAPTIONS)),
    "WebDataset": (
        "captions",
        {"0.tar": as_tar(bundles(CAPTIONS[:2])), "1.tar": as_tar(bundles(CAPTIONS[2:]))},
    ),
    "gzipped WebDataset": (
        "captions",
        {"0.tar.gz": gzipped(as_tar(bundles(CAPTIONS, "json", lambda text: json.dumps({"caption": text}))))},
    ),
    "an image struct": (
        "captions",
        {"a.parquet": as_parquet([{"image": held(n), "text": t} for n, t in CAPTIONS])},
    ),
    "NeMo segments": (
        "speech",
        {"manifest.json": as_jsonl(SEGMENTS), "talk.wav": recording(np.concatenate([*SOUNDS.values()]))},
    ),
    "tarred NeMo": (
        "speech",
        {"tarred_audio_manifest.json": as_jsonl(LAYOUTS["NeMo"][1]), "audio_0.tar": as_tar(MEDIA)},
    ),
    "clips in a tar": ("speech", {"0.tar": as_tar(bundles(TRANSCRIPTS))}),
    "an audio struct": (
        "speech",
        {"a.parquet": as_parquet([{"audio": held(name), "text": text} for name, text in TRANSCRIPTS])},
    ),
    "samples as numbers": ("speech", {"a.parquet": as_parquet(ARRAYS)}),
    "plain text": ("lines", {"book.txt": "\r\n\r\n".join(LINES)}),
}


def chat(pairs, images=(), audios=()):
    said = [[text] if text else [] for pair in pairs for text in pair]
    said[0][:0] = [ImageSlot()] * len(images) + [AudioSlot()] * len(audios)
    spoken = (Turn(("user", "assistant")[at % 2], tuple(content)) for at, content in enumerate(said))
    return Conversation(tuple(spoken), tuple(map(MEDIA.get, images)), tuple(map(MEDIA.get, audios)))


MEANT = {
    "chats": [chat(pairs, images) for images, pairs in CHATS],
    "captions": [chat([("", text)], images=[name]) for name, text in CAPTIONS],
    "speech": [chat([("", text)], audios=[name]) for name, text in TRANSCRIPTS],
    "pages": [Conversation((Turn("document", (a, ImageSlot(), b)),), (MEDIA[name],)) for a, name, b in PAGES],
    "lines": [Conversation((Turn("document", (line,)),)) for line in LINES],
}


def items_of(sample):
    return [(phase, item) for phase, items in sample.items.items() for item in items]


def as_seen(sample, inputs):
    return sample.input_ids.tolist(), sample.labels.tolist(), [each.tobytes() for each in inputs]


@pytest.fixture(scope="module")
def assert_same(omni):
    """Compares a data set with rows that no reader has touched."""
    recipe = load_recipe({"model": pieces.model(omni, generator=None), "data": {"path": "."}, "output": "."})
    model = open_model(recipe.model).preprocessor()
    expected = {name: [] for name in MEANT}
    for name, rows in MEANT.items():
        for row in rows:
            sample = lay_out(row, model, supervise_all=row.is_document)
            expected[name].append(as_seen(sample, payloads(row, model, items_of(sample))))
            assert sample.shape.supervised
            assert len(items_of(sample)) >= len(row.images) + len(row.audios)

    def assert_same(dataset, name):
        reader, seen = SampleReader(dataset, model, 8192), []
        for index in range(len(dataset)):
            (sample,) = reader.samples(index)
            seen.append(as_seen(sample, reader.payloads(index, items_of(sample))))
        assert seen == expected[name]

    return assert_same


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_container(assert_same, tmp_path, layout, container):
    name, rows = LAYOUTS[layout]
    assert_same(open_path(save(tmp_path, CONTAINERS[container](rows) | MEDIA)), name)


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_kind_of_folder(assert_same, tmp_path, folder):
    name, files = FOLDERS[folder]
    save(tmp_path, files)
    assert_same(open_path(tmp_path), name)


def test_columns_of_any_name(assert_same, tmp_path):
    path = save(tmp_path, {"rows.json": RENAMED, **MEDIA})
    assert_same(open_path(path, columns=INFO["columns"] | INFO["tags"]), "chats")


@pytest.mark.parametrize("layout", ["LLaVA", "NeMo", "OBELICS"])
def test_rows_and_media_by_url(assert_same, server, layout):
    name, rows = LAYOUTS[layout]
    server.files |= below("set", {"rows.jsonl": as_jsonl(rows), **MEDIA})
    assert_same(open_path(f"{server.url}/set/rows.jsonl"), name)
