"""Which of a data set's splits is meant, and which files belong to it."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from plait.core.errors import PlaitError
from plait.data.account import common_folder
from plait.data.discovery.seen_files import OTHER_SPLIT, SeenFiles, identities
from plait.data.discovery.split_names import TRAIN, is_held_out, sort_names, split_in
from plait.data.files.rows import name_keys
from plait.data.media.opening import kind_by_name

EVERY = "all"
"""The split that takes every file, as in Hugging Face's `datasets`."""

USUAL_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
"""The spellings that `datasets` knows for each split."""
_KINDS = {name: kind for kind, names in USUAL_NAMES.items() for name in names}


class NoSplitsByName(PlaitError):
    """A split is asked for, and the files' names show none. A column still may."""


@dataclass(frozen=True)
class Selection:
    """The part of a data set that a source asks for."""

    key: str
    """Where the recipe names the source."""
    subset: str | None
    split: str | None
    for_validation: bool
    reserved: Collection[str] = ()
    """The identities of the files that are all for validation."""
    why_no_rows: Callable[[str], str | None] = lambda _: None
    """Looks into a file that may hold something other than data."""
    seen: SeenFiles = field(default_factory=SeenFiles)

    def error(self, message: str) -> PlaitError:
        return PlaitError(f"{self.key}: {message}")

    def whole(self) -> Self:
        """A selection of everything, for files that have been chosen already."""
        return replace(self, subset=None, split=EVERY)

    def unreserved(self, folder: Path | str, names: Sequence[str]) -> list[str]:
        if not self.reserved:
            return list(names)
        known = zip(names, identities(folder, names), strict=True)
        return [name for name, identity in known if identity not in self.reserved]

    def choose(self, splits: Collection[str], holder: object) -> list[str]:
        """Every split, or that of the name, or else the only one if it suits, or the only one of its kind."""
        may_be_any = not self.split and (self.for_validation or not any(map(is_held_out, splits)))
        if self.split == EVERY or (len(splits) == 1 and may_be_any):
            return list(splits)
        usual = ["validation", "test"] if self.for_validation else [TRAIN]
        for name in [self.split] if self.split else usual:
            if name in splits:
                return [name]
            alike = [each for each in splits if split_in(each) == kind_of_split(name)]
            if len(alike) == 1:
                return alike
            if alike:
                break
        error = self.error(f"{holder} has the splits {name_keys(splits)}. Choose one with {self.key}.split.")
        raise NoSplitsByName(*error.args) if len(splits) == 1 else error

    def among(self, folder: Path | str, names: Sequence[str], *, are_titles: bool = False) -> list[str]:
        """The files or subfolders whose names put them in the split."""
        names = self.unreserved(folder, names) or names
        if self.split and self.split.lower() not in (EVERY, *_KINDS):
            named = re.compile(rf"(?<![a-z]){re.escape(self.split)}(?![a-z])", re.IGNORECASE)
            if chosen := list(filter(named.search, names)):
                return chosen
        sorting = sort_names(names, are_titles=are_titles)
        if sorting.open and self.split is None and not self.for_validation:
            doubted = name_keys(name or "." for name in sorting.open)
            beside = name_keys(name for name in names if name not in sorting.open)
            raise self.error(
                f"in {folder}, the names leave it open whether to train on {doubted}, beside "
                f"{beside}. List the files to train on in {self.key}, "
                f"or take them all with {self.key}.split={EVERY}."
            )
        wanted = self.choose(dict.fromkeys(sorting.splits.values()), folder)
        # Asked for by name, the training split is only the files that say so.
        doubtful = set(sorting.open) if self.split and wanted == [TRAIN] and self.split != EVERY else set()
        chosen = [name for name in names if sorting.splits[name] in wanted and name not in doubtful]
        if not are_titles:
            self.seen.leave(folder, sorted({*names} - {*chosen}), OTHER_SPLIT)
        return chosen

    def among_matches(self, pattern: str, files: Sequence[str]) -> list[str]:
        """A pattern answers what names leave open, but a wildcard may catch files of several splits."""
        folder = common_folder(files)
        if self.split or split_in(pattern.removeprefix(folder)):
            return list(files)
        has_media = any(map(kind_by_name, files))
        names = [file.removeprefix(folder) for file in files]
        names = [name.rpartition("/")[0] for name in names] if has_media else names
        sorting = sort_names(dict.fromkeys(names), are_titles=has_media)
        splits = {**sorting.splits, **dict.fromkeys(sorting.open, TRAIN)}
        if len(present := dict.fromkeys(splits.values())) == 1:
            return list(files)
        wanted = self.choose(present, pattern)
        chosen = [file for file, name in zip(files, names, strict=True) if splits[name] in wanted]
        self.seen.reasons |= dict.fromkeys(sorted({*files} - {*chosen}), OTHER_SPLIT)
        return chosen


def kind_of_split(name: str) -> str:
    """The one name for a split's usual spellings. Any other name is its own."""
    return _KINDS.get(name.lower(), name)
