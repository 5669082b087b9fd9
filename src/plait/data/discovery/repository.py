"""A hub repository's files and splits, by the rules of Hugging Face's `datasets`.

plait departs from them only where they would give media without their text, or train on held-out files.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from plait.data.discovery.descriptions import Config
from plait.data.discovery.folders import (
    among,
    files_in,
    found_in,
    is_metadata,
    without_descriptions,
    without_sidecars,
)
from plait.data.discovery.found import FoundFile
from plait.data.discovery.split_names import TRAIN, is_held_out, sort_names, split_in
from plait.data.discovery.splits import USUAL_NAMES, Selection
from plait.data.files.archives import members
from plait.data.files.registry import CSV_SUFFIXES, JSON_SUFFIXES
from plait.data.media.opening import kind_by_name

_TEXT, _TAR = (".txt",), (".tar",)
# Where two formats have as many files, the earlier one is read.
_FORMATS = ((".parquet",), (".arrow",), JSON_SUFFIXES, CSV_SUFFIXES, _TEXT, _TAR)
_FORMAT_OF_SUFFIX = {suffix: each for each in _FORMATS for suffix in each}
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_APART = r"[-._ 0-9]"
# Folders' names outrank files'. A split's files are read in the order of these patterns.
_IN_FOLDER = (
    r"(.*/)?{word}/.*",
    rf"(.*/)?{{word}}{_APART}[^/]*/.*",
    rf".*{_APART}{{word}}/.*",
    rf".*{_APART}{{word}}{_APART}[^/]*/.*",
)
_IN_FILE = (rf"(.*/)?{{word}}{_APART}[^/]*", rf".*{_APART}{{word}}{_APART}[^/]*")
_MEMBERS_TRIED = 8


def in_repository(folder: Path, config: Config, wanted: Selection, name: str) -> list[FoundFile] | None:
    """Returns None for a repository of only media or the like, which is then read as any folder is."""
    folder /= config.folder
    if config.patterns:
        names = config.files(folder, wanted, name)
        if tables := _holding_rows(folder, names, wanted):
            return found_in(folder, [each for each in tables if _format(each) != _TEXT] or tables)
        return among(folder, names, wanted.whole())
    if not (tables := _holding_rows(folder, files_in(folder), wanted)):
        return None
    splits = _splits(tables)
    if _misses_held_out(splits, tables, wanted):
        usual = {*_of_commonest_format([file for file in tables if not is_held_out(file)])}
        chosen = wanted.among(folder, sorted(file for file in tables if file in usual or split_in(file)))
    else:
        chosen = [file for split in wanted.choose(splits, name) for file in splits[split]]
    return found_in(folder, _of_commonest_format(list(dict.fromkeys(chosen))))


def _misses_held_out(splits: Mapping[str, list[str]], tables: Sequence[str], wanted: Selection) -> bool:
    """`datasets` does not know valset.jsonl, trains on train/val.jsonl, and drops qa.csv beside val.csv."""
    held_out = {name for name, split in sort_names(tables).splits.items() if split != TRAIN}
    if not splits or not held_out.isdisjoint(splits.get(TRAIN, ())):
        return True
    if all(map(is_held_out, splits)) and not wanted.split:
        return len({file for files in splits.values() for file in files}) < len(tables)
    return wanted.for_validation and list(splits) == [TRAIN] and bool(held_out)


def _holding_rows(folder: Path, names: Sequence[str], wanted: Selection) -> list[str]:
    names = without_descriptions(folder, names, wanted)
    files = list(filter(_format, without_sidecars(names)))
    tables = [name for name in files if _format(name) != _TAR]
    if tables and all(_holds_only_media(folder / name) for name in files if _format(name) == _TAR):
        files = tables
    # Beside media, a text file is a list of classes or the like, and a metadata file has the rows.
    if sum(map(bool, map(kind_by_name, names))) >= len(files):
        return list(filter(is_metadata, files)) or [name for name in files if _format(name) != _TEXT]
    return files


def _splits(names: Sequence[str]) -> Mapping[str, list[str]]:
    names = sorted(names)
    splits: dict[str, list[str]] = {}
    for name in names:
        if shard := _SHARD.fullmatch(name):
            splits.setdefault(shard[1], []).append(name)
    for templates in (_IN_FOLDER, _IN_FILE):
        if splits:
            break
        for split, words in USUAL_NAMES.items():
            patterns = [re.compile(each.format(word=word)) for word in words for each in templates]
            if matched := [name for pattern in patterns for name in filter(pattern.fullmatch, names)]:
                splits[split] = matched
    return splits


def _of_commonest_format(names: Sequence[str]) -> list[str]:
    counts = Counter(_format(name) for name in names if not is_metadata(name)) or Counter(map(_format, names))
    commonest = max(_FORMATS, key=counts.__getitem__)
    return [name for name in names if _format(name) == commonest]


def _format(name: str) -> tuple[str, ...] | None:
    """A file's format, even under a compression that plait refuses, so that it is not passed over."""
    suffixes = reversed(Path(name.lower().replace(".tgz", ".tar")).suffixes)
    return next(filter(None, map(_FORMAT_OF_SUFFIX.get, suffixes)), None)


def _holds_only_media(path: Path) -> bool:
    """Whether an archive begins with media alone, as one does whose images a table names."""
    return all(kind_by_name(member.name) for _, member in islice(members(path), _MEMBERS_TRIED))
