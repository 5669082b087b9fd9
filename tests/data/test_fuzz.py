"""Any rows come back as they were written. Any damage gives rows or a message, and never a traceback."""

import copy
import json
import random
import signal
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.core.errors import PlaitError, RowError
from plait.data.media.audio import load_clip
from plait.data.media.images import load_image
from tests.data.discovery.test_finding import CARDED, SPLIT_FOLDERS
from tests.data.formats.test_layouts import boxed, said
from tests.data.saving import CONTAINERS, as_bytes, as_jsonl, save
from tests.data.test_same_rows import CHAT_LAYOUTS, FOLDERS, LAYOUTS, MEDIA, chat
from tests.support.data.opening import conversations, open_path

ROUNDS = [pytest.param(range(15), id="some"), pytest.param(range(15, 300), id="many", marks=pytest.mark.slow)]
SCRAPS = [*map(str.encode, '[]{}",:;\t\n\r\\\0\ufeff'), b"\xff", b"null", b"9" * 30, b"\\ud800", b"<image>"]
STRANGE = [
    *(
        None,
        True,
        -1,
        0,
        10**30,
        1.5,
        float("nan"),
        "",
        " ",
        "\0",
        "\ud800",
        "<image>",
        "<bbox>",
        "[",
        "[[]]",
    ),
    *(
        "data:;base64,=",
        "x" * 5000,
        [],
        [[]],
        [None],
        [{}],
        [1, "a"],
        {},
        {"a": []},
        {"type": []},
        {"path": 1},
    ),
]
ROWS = [
    *(rows[1] for _, rows in LAYOUTS.values()),
    boxed(bbox=[[0.1, 0.2, 0.3, 0.4]], bbox_type="norm1", image_id=[0]) | {"images": ["0.png"]},
    {"tools": [{"name": "f"}], **said(("user", "Q"), ("function_call", {"name": "f"}), ("tool", [1]))},
    {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}]},
    {"audio": {"array": [0.1, 0.2], "sampling_rate": 16_000}, "offset": 0, "duration": 1, "text": "A"},
]

# A table has no way to keep a line end's kind, or a space that opens a cell.
TEXT = st.text(
    st.sampled_from("\"',;|\t\n\\[]{}:<> a0") | st.characters(exclude_categories=["Cs", "Cc"]), max_size=12
).map("a{}".format)


@pytest.fixture(autouse=True)
def deadline():
    def hung(*_):
        pytest.fail("a reader hangs")

    previous = signal.signal(signal.SIGVTALRM, hung)
    signal.setitimer(signal.ITIMER_VIRTUAL, 60)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    chats=st.lists(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3), min_size=1, max_size=3),
    layout=st.sampled_from(list(CHAT_LAYOUTS)),
    container=st.sampled_from(list(CONTAINERS)),
)
def test_any_text_is_read_as_it_was_written(tmp_path_factory, chats, layout, container):
    files = CONTAINERS[container]([CHAT_LAYOUTS[layout]([], pairs) for pairs in chats])
    dataset = open_path(save(tmp_path_factory.mktemp("rows"), files))
    assert conversations(dataset) == [chat(pairs) for pairs in chats]


def rows_read(path, **settings):
    """Lets through any error that a user would see as a traceback."""
    count = 0
    with suppress(PlaitError):
        dataset = open_path(path, **settings)
        for index in range(min(len(dataset), 20)):
            with suppress(RowError):
                row = dataset.conversation(index)
                count += 1
                list(map(load_image, row.images))
                [load_clip(clip, 16_000) for clip in row.audios]
    return count


def damaged(content, rng):
    content = bytearray(as_bytes(content))
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Headers and footers hold most of the structure.
        at = int(rng.betavariate(0.5, 0.7) * len(content))
        span = slice(at, at + rng.choice([0, 1, 1, 1, 8, len(content)]))
        content[span] = rng.choice(
            [b"", rng.randbytes(1), rng.randbytes(1), rng.choice(SCRAPS), content[:at]]
        )
    return bytes(content)


def with_strange_value(value, rng):
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.15:
        return rng.choice(STRANGE)
    value = copy.copy(value)
    at = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[at]
    else:
        value[at] = with_strange_value(value[at], rng)
    return value


SETS = {
    **{name: save_rows(LAYOUTS["TRL"][1]) for name, save_rows in CONTAINERS.items()},
    **{name: files for name, (_, files) in FOLDERS.items()},
    "a saved set": SPLIT_FOLDERS["save_to_disk"],
    "a card": CARDED | {"README.md": CARDED["README.md"].replace("charts\n", "default\n")},
}


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("name", SETS)
def test_damaged_files(tmp_path, name, rounds):
    files = SETS[name]
    save(tmp_path, files | (MEDIA if name in CONTAINERS else {}))
    assert rows_read(tmp_path)
    for seed in rounds:
        rng = random.Random(seed)
        victim = rng.choice([file for file in files if file not in MEDIA] or list(files))
        # Reading goes by size and time, so each damaged copy needs a folder of its own.
        folder = tmp_path / str(seed)
        save(folder, files | {victim: damaged(files[victim], rng)} | (MEDIA if name in CONTAINERS else {}))
        rows_read(folder)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("row", ROWS, ids=lambda row: " ".join(row))
def test_values_of_the_wrong_kind(tmp_path, row, rounds):
    path = save(tmp_path, {"rows.jsonl": as_jsonl([row]), **MEDIA})
    assert rows_read(path) == 1
    for seed in rounds:
        strange = with_strange_value(row, random.Random(seed))
        for rows in ([strange], [row, row, strange]):
            path.write_text("\n".join(map(json.dumps, rows)))
            rows_read(path, max_pixels=100)
