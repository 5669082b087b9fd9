"""A value that names a medium is used or rejects its row, and no row's result depends on its place."""

import copy
import random

import pytest

from plait.core.errors import RowError
from plait.core.sample.media_source import Segment
from plait.data.formats.context import Context
from plait.data.formats.registry import read_row
from tests.data.formats.test_layouts import ASKED, MEDIA, QA, SEEN, exchange
from tests.data.reading import contents, names, outcomes
from tests.data.saving import CONTAINERS, as_jsonl, as_parquet, as_tar, below, in_base64, picture, save
from tests.support.data.opening import open_path

PLAIN = {"question": "Q", "answer": "A"}
CAPTION = {"image": "a.png", "caption": "A"}
URL = "https://example.invalid/cat.jpg"
PAGE = "https://example.invalid/wiki/Cat"
HELD = {"bytes": MEDIA["a.png"], "path": "0042.png"}


@pytest.fixture
def opened(tmp_path):
    def opened(*rows, **settings):
        is_held = any(HELD in row.values() for row in rows)
        table = {"rows.parquet": as_parquet(rows)} if is_held else {"rows.jsonl": as_jsonl(rows)}
        return open_path(save(tmp_path, table | MEDIA | below("other", {"a.png": picture(2)})), **settings)

    return opened


def with_question(**keys):
    row = exchange()
    row["messages"][0] |= keys
    return row


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (PLAIN | {"figure": "a.png"}, "figure"),
        (PLAIN | {"exhibit": "not here.JPG"}, "exhibit"),
        (PLAIN | {"image": "a.png", "reference_image": "b.png"}, "reference_image"),
        (PLAIN | {"image": "a.png", "image_b": "https://example.invalid/7"}, "image_b"),
        (PLAIN | {"image": "a.png", "image_path": "other/a.png"}, "image_path"),
        (PLAIN | {"image": "a.png", "IMAGE": "b.png"}, "IMAGE"),
        (PLAIN | {"image": "a.png", "mask": "b.png"}, "mask"),
        (PLAIN | {"image": "a.png", "narration": "x.wav"}, "narration"),
        (PLAIN | {"image": HELD, "image_path": "other/a.png"}, "image_path"),
        (PLAIN | {"image": HELD, "edited": {"bytes": MEDIA["b.png"]}}, "edited.bytes"),
        (PLAIN | {"meta": {"image": "a.png"}}, "meta.image"),
        (PLAIN | {"meta": {"image": "0042"}}, "meta.image"),
        (PLAIN | {"meta": '{"pages": [{"scan": "a.png"}]}'}, "meta.pages.scan"),
        (PLAIN | {"meta": {"voice": {"array": [0.1, 0.2], "sampling_rate": 16_000}}}, "meta.voice"),
        (PLAIN | {"blob": in_base64(MEDIA["a.png"])}, "blob"),
        (PLAIN | {"image_id": 139}, "image_id"),
        (exchange(media=[{"type": "image", "url": "https://example.invalid/7"}]), "media.url"),
        (PLAIN | {"audio": "x.wav", "meta": {"image_url": URL}}, "meta.image_url"),
        (PLAIN | {"image": "a.png", "meta": {"image": URL}}, "meta.image"),
        (PLAIN | {"image": HELD, "meta": {"images": ["left.jpg", "right.jpg"]}}, "meta.images"),
        (PLAIN | {"image": "a.png", "attachments": [{"url": URL}]}, "attachments.url"),
        (PLAIN | {"image": "a.png", "mask_url": URL}, "mask_url"),
        (PLAIN | {"image": "a.png", "title": "b.png"}, "title"),
        (PLAIN | {"steps": [1, "a.png"]}, "steps"),
        (PLAIN | {"key": {"image": "a.png"}}, "key.image"),
        (PLAIN | {"part": {"mimeType": "image/png", "fileUri": "https://example.invalid/7"}}, "part.fileuri"),
        (exchange(output="b.png"), "output"),
        (exchange("What is in a.png?", figure="a.png"), "figure"),
        (exchange([{"type": "image", "image": "a.png", "path": "b.png"}]), "messages.content.path"),
        (with_question(image_url="a.png"), "messages.image_url"),
        (with_question(attachments=[{"file": "x.wav"}]), "messages.attachments.file"),
        ({"texts": [{"user": "Q", "assistant": "A", "image": "a.png"}]}, "texts.image"),
        ({"img": "a.png", "photo": "b.png", "text": "A"}, "photo"),
        ({"recording": "x.wav", "text": "A"}, "recording"),
        ({"audio_filepath": "x.wav", "text": "A", "image_path": "a.png"}, "image_path"),
        ({"texts": ["A"], "images": [None], "video": "a.mp4"}, "video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_medium_that_the_model_would_not_get_rejects_its_row(opened, row, key):
    (outcome,) = outcomes(opened(row))
    assert outcome.startswith(f"rejected: the key '{key}' ")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "a.png", "answer": "Save it as b.png"}, "user: a.png | assistant: Save it as b.png"),
        (exchange("<image>b.png", image="a.png"), "user: [image]b.png | assistant: A"),
        (PLAIN | {"note": "The first draft of this spoke of a file named a.png"}, QA),
        (PLAIN | {"has_image": "no", "image_count": 0, "meta": {"image": None}}, QA),
        (PLAIN | {"tools": [{"name": "f", "default": "a.png"}]}, None),
        (exchange(image="a.png", id="7.png", image_id=7, source="a.png", coco_url=URL), ASKED),
        (exchange(image="other/a.png", meta={"file_name": "gone/a.jpg", "url": URL}), ASKED),
        ({"image": HELD, "caption": "A", "path": "/home/cache/0042.png", "url": URL}, SEEN),
        ({"image": HELD, "caption": "A", "flickr_original_url": URL, "flickr_300k_url": URL}, SEEN),
        (CAPTION | {"OriginalURL": URL, "downloadurl": URL, "metadata_url": URL}, SEEN),
        (CAPTION | {"title": "DSC_1.JPG", "exif": '{"Image DocumentName": "scan.tif"}'}, SEEN),
        ({"image_url": URL, "caption": "A", "flickr_url": "https://example.invalid/7_z.jpg"}, SEEN),
        ({"image": {"path": "a.png", "url": URL}, "caption": "A"}, SEEN),
        ({"text": "A", "video_id": "dQw4"}, "document: A"),
        (
            {"texts": ["A", None], "images": [None, "a.png"], "metadata": f'[null, {{"src": "{URL}"}}]'},
            "document: A[image]",
        ),
    ],
)
def test_text_and_a_mediums_origin_are_no_further_media(opened, row, expected):
    (outcome,) = outcomes(opened(row))
    assert outcome == expected if expected else outcome.endswith(QA)


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        (PLAIN | {"figure": "a.png"}, {"images": "figure"}, ["a.png"]),
        (PLAIN | {"image": "a.png", "My Mask": "b.png"}, {"images": "My Mask, image"}, ["b.png", "a.png"]),
        (PLAIN | {"image": "a.png", "mask": "b.png"}, {"mask": None}, ["a.png"]),
        (
            PLAIN | {"meta": {"image": "a.png", "old": "b.png"}},
            {"images": "meta.image", "meta.old": None},
            ["a.png"],
        ),
        (
            exchange(media=[{"path": "b.png"}, {"path": "a.png"}]),
            {"images": "media.path"},
            ["b.png", "a.png"],
        ),
        (with_question(image_url="a.png"), {"messages.image_url": None}, []),
    ],
)
def test_the_recipe_uses_such_a_key_or_leaves_it_out(opened, row, columns, expected):
    assert names(opened(row, columns=columns).conversation(0).images) == expected


def test_a_header_may_have_spaces(opened):
    dataset = opened(PLAIN | {"Chat Template Kwargs": '{"enable_thinking": false}'})
    assert dataset.conversation(0).turns[0].template_variables == {"enable_thinking": False}


def test_naming_one_column_does_not_drop_another(opened):
    (outcome,) = outcomes(opened(PLAIN | {"image": "a.png", "pic": "b.png"}, columns={"images": "pic"}))
    assert outcome.startswith("rejected: the key 'image' names an image")


def test_a_row_that_stands_alone_is_held_to_the_same(tmp_path):
    with pytest.raises(RowError, match=r"set data\.columns\.images=meta\.image"):
        read_row(exchange(meta={"image": "a.png"}), Context(tmp_path))


def test_a_shards_files_and_those_that_its_json_names_must_agree(tmp_path):
    files = {
        **{"0.png": picture(0), "0.mask.png": picture(1), "0.json": exchange(image="0.png")},
        **{"1.png": picture(0), "1.json": exchange(images=["1.png", "1.right.png"])},
        **{"2.png": picture(0), "2.json": exchange(image="old/name.jpg", url=URL)},
    }
    unnamed, absent, renamed = outcomes(open_path(save(tmp_path, {"0.tar": as_tar(files)})))
    assert unnamed.startswith("rejected: the key 'mask.png' names an image")
    assert (absent, renamed) == ("rejected: the row's JSON names 2 image files, and the row holds 1", ASKED)


@pytest.mark.parametrize(
    ("usual", "rare", "expected", "settings"),
    [
        (PLAIN | {"image_1": "a.png", "image_2": None}, {"image_2": "b.png"}, "user: [image][image]Q", {}),
        (PLAIN, {"img_path": "a.png"}, ASKED, {}),
        (PLAIN, {"figure": "a.png"}, "rejected: the key 'figure'", {}),
        (PLAIN, {"figure": "a.png"}, ASKED, {"columns": {"images": "figure"}}),
        ({"text": "A"}, {"image": "a.png"}, SEEN, {}),
        ({"text": "A"}, exchange(), QA, {}),
        ({"text": "A"}, {"url": URL}, SEEN, {}),
        ({"text": "A", "url": PAGE}, {"url": URL}, "document: A", {}),
        ({"text": "A", "meta": {"url": PAGE}}, {"meta": {"url": URL}}, "document: A", {}),
        (CAPTION, {"description": "B", "text": "C"}, "rejected: the row has text in", {}),
    ],
)
def test_one_row_in_thousands_is_read_by_its_own_keys(opened, usual, rare, expected, settings):
    for at in (0, 1501):
        rows = [usual] * 2000
        rows[at] = usual | rare
        found = outcomes(opened(*rows, **settings))
        assert found.pop(at).startswith(expected)
        assert set(found) == set(outcomes(opened(usual)))


def test_the_files_of_one_row_in_thousands_are_found_in_a_usual_folder(tmp_path):
    rows = [PLAIN] * 1501 + [PLAIN | {"image": "c.png"}] + [PLAIN] * 500
    dataset = open_path(save(tmp_path, {"rows.jsonl": as_jsonl(rows), "images/c.png": picture()}))
    assert dataset.conversation(1501).images == (tmp_path / "images/c.png",)


@pytest.mark.parametrize("at", [0, 777])
@pytest.mark.parametrize(("usual", "rare"), [("", "images"), ("images", ""), ("images", "media")])
def test_files_in_two_folders_are_found_in_any_order(tmp_path, usual, rare, at):
    rows = [CAPTION] * 1000
    rows[at] = CAPTION | {"image": "c.png"}
    files = {f"{usual}/a.png".lstrip("/"): picture(), f"{rare}/c.png".lstrip("/"): picture()}
    dataset = open_path(save(tmp_path, {"rows.jsonl": as_jsonl(rows)} | files))
    assert dataset.conversation(at).images == (tmp_path / rare / "c.png",)
    assert dataset.conversation(1).images == (tmp_path / usual / "a.png",)


def test_a_rows_media_may_each_lie_in_their_own_folder(tmp_path):
    rows = as_jsonl([PLAIN | {"image": "a.png", "audio": "x.wav"}])
    files = {"rows.jsonl": rows, "images/a.png": picture(), "audio/x.wav": MEDIA["x.wav"]}
    found = open_path(save(tmp_path, files)).conversation(0)
    assert (*found.images, *found.audios) == (tmp_path / "images/a.png", tmp_path / "audio/x.wav")


@pytest.mark.parametrize("row", [PLAIN | {"question": ""}, PLAIN | {"question": None}, exchange(" ")])
def test_a_row_that_asks_nothing_is_rejected(opened, row):
    empty, shown, told = outcomes(opened(row, row | {"image": "a.png"}, row | {"system": "Rhyme."}))
    assert empty.startswith("rejected: the question is empty")
    assert ("[image]" in shown, told.startswith("system: Rhyme.")) == (True, True)


def test_two_rows_in_thousands_that_share_a_recording_are_segments(opened):
    rows = [{"audio": f"{at}.wav", "start": 0.25, "end": 0.5, "text": "A"} for at in range(2000)]
    rows[1501] |= {"audio": "700.wav", "start": 0.125}
    (clip,) = opened(*rows).conversation(700).audios
    assert clip == Segment(clip.whole, 0.25, 0.25)


@pytest.mark.parametrize(
    ("whole", "broken"),
    [
        (CAPTION | {"category": "pets"}, {"image": "a.png", "category": "pets"}),
        ({"image": "a.png", "text": "A"}, {"text": "A"}),
        (exchange(text="A"), {"text": "A"}),
    ],
)
@pytest.mark.parametrize("count", [149, 150])
def test_a_row_that_lacks_what_most_have_is_rejected_wherever_they_lie(opened, whole, broken, count):
    rows = [whole] * count + [broken] * (300 - count)
    for order in (rows, rows[::-1], random.Random(0).sample(rows, 300)):
        assert sum(each.startswith("rejected") for each in outcomes(opened(*order))) == 150 * (count == 150)


FILES = {f"{at}.png": picture(at) for at in range(4)}
NAMES = {content: name for name, content in FILES.items()}
KEYS = [
    *(
        "image",
        "images",
        "Photo Path",
        "image_1",
        "image_2",
        "image_b",
        "img",
        "image_path",
        "image_url",
        "photo",
    ),
    *("file_name", "path", "url", "figure", "reference_image", "mask", "source", "content", "value", "x"),
]
NESTS = ["meta", "media", "extra", "attachments"]
BASES = [
    PLAIN,
    exchange(),
    exchange([{"type": "text", "text": "Q"}]),
    {"texts": [{"user": "Q", "assistant": "A"}]},
    {"caption": "A"},
    {"text": "A"},
    {"texts": ["A"], "images": [None]},
    {"text_list": ["A"], "image_info": []},
]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)


def row_with_media(base, rng):
    """With the files that it names, each in some spelling, under some key, in some object of the row."""
    row, named = copy.deepcopy(base), []
    for name in rng.sample(list(FILES), rng.choice([0, 1, 1, 2, 3])):
        value = rng.choice([name, name, f"./{name}", f"data:image/png;base64,{in_base64(FILES[name])}"])
        value = rng.choice([value, value, [value], {"path": value}, [{"type": "image", "url": value}]])
        key = rng.choice(KEYS)
        while rng.random() < 0.2:
            key, value = rng.choice(NESTS), rng.choice([{key: value}, [{key: value}]])
        holder = rng.choice([row, row, *objects_in(row)])
        # Those two may be the row's own text, which is free to spell a file's name.
        if key not in holder and not (key in ("content", "value") and isinstance(value, str | list)):
            holder[key] = value
            named.append(name)
    return row, sorted(named)


def media_used(dataset, index):
    try:
        return sorted(NAMES[each] for each in contents(dataset.conversation(index).images))
    except RowError:
        return None


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(at, marks=pytest.mark.slow) for at in range(8, 64))]
)
@pytest.mark.parametrize("container", ["lines", "csv"])
def test_media_named_are_media_used_or_rejected_in_any_order(tmp_path, container, seed):
    rng = random.Random(seed)
    bases = [
        BASES[seed % len(BASES)],
        rng.choice(BASES) if container == "lines" else BASES[seed % len(BASES)],
    ]
    cases = [row_with_media(rng.choice(bases), rng) for _ in range(150)]
    results = []
    for folder, order in (("a", range(150)), ("b", rng.sample(range(150), 150))):
        files = CONTAINERS[container]([cases[at][0] for at in order])
        dataset = open_path(save(tmp_path / folder, files | FILES))
        results.append({at: media_used(dataset, index) for index, at in enumerate(order)})
    assert results[0] == results[1]
    for at, (row, named) in enumerate(cases):
        assert results[0][at] in (named, None), row
    assert any(used is not None for used in results[0].values())
