"""A run says what it reads, and never goes on with other rows than it began with."""

import shutil

import pytest

from plait.core.errors import PlaitError
from plait.distributed.events import DataRead, Warned
from plait.recipe import load_recipe
from tests.data.saving import as_jsonl, save
from tests.support.runs import train_here
from tests.support.tiny import read_lines, recipe, reworded
from tests.training.resume.test_release import home  # noqa: F401


def test_a_run_opens_with_what_was_read_and_what_was_not(tiny, tmp_path):
    rows, folder = read_lines(tiny / "no_image.jsonl"), tmp_path / "set"
    save(folder, {"train.jsonl": as_jsonl(rows), "mine.jsonl": as_jsonl([reworded(rows[0])]), "a.zip": "PK"})
    keys = [f"data.path={folder}", f"data.validation={folder / 'mine.jsonl'}"]
    first, second, *_ = train_here(load_recipe(recipe(tiny, tmp_path / "run"), keys))
    assert first == DataRead(
        [
            f"Read for data.path: 5 rows from {folder / 'train.jsonl'}",
            f"Read for data.validation: 1 row from {folder / 'mine.jsonl'}",
        ]
    )
    assert second == Warned(f"Not read (not of the kind that holds the rows here): {folder / 'a.zip'}")


def test_a_run_of_the_release_is_refused_if_its_rows_are_now_held_out(home):  # noqa: F811
    copy = shutil.copy(home.parent / "format-1" / "rows.jsonl", home.parent / "format-1" / "copy.jsonl")
    with pytest.raises(PlaitError, match=r"cannot resume .* also in data\.validation"):
        train_here(load_recipe(home / "lora.yaml", [f"data.validation={copy}"]))
