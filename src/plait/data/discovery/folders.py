"""Which of a folder's files hold its rows."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from plait.core.errors import PlaitError
from plait.data.discovery.found import FoundFile
from plait.data.discovery.seen_files import OTHER_SPLIT, is_prose
from plait.data.discovery.split_names import TRAIN, is_held_out, sort_names, split_in
from plait.data.discovery.splits import EVERY, Selection
from plait.data.files.csv_rows import has_header
from plait.data.files.registry import CSV_SUFFIXES, JSON_SUFFIXES, PLAIN_SUFFIXES, open_rows, suffix_of
from plait.data.files.rows import name_keys
from plait.data.files.text_file import TextFile
from plait.data.media.opening import kind_by_name

TAR_SUFFIXES = (".tar", ".tgz")
_ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
TABLE_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *_ARROW_SUFFIXES)
_DESCRIPTION = re.compile(
    r"(dataset_infos?|dataset_dict|_info|wids-meta|croissant|\d+_stats)\.json"
    r"|(instances|person_keypoints|stuff|panoptic)_(train|val)20\d\d\.json"  # COCO's, beside its captions.
)
_DESCRIPTION_OR_DATA = re.compile(r"(state|sizes|info|config|metadata|.*_stats)\.json")
_MOST_FILES_TRIED = 8
_OTHER_KIND = "not of the kind that holds the rows here"


def in_folder(folder: Path, wanted: Selection) -> list[FoundFile]:
    return among(folder, files_in(folder), wanted)


def among(folder: Path, names: Sequence[str], wanted: Selection) -> list[FoundFile]:
    """The tables or shards among these files. Without any, the media, or else the text files."""
    names = without_descriptions(folder, names, wanted)
    if tables := tables_among(folder, names, wanted):
        chosen = wanted.among(folder, tables)
        _name_media_without_metadata(folder, tables, names, wanted)
    elif any(map(kind_by_name, names)):
        return [FoundFile(folder, folder, listing=_media_of_split(folder, names, wanted))]
    elif texts := [name for name in names if suffix_of(Path(name)) in PLAIN_SUFFIXES]:
        chosen = wanted.among(folder, texts, are_titles=True)
    else:
        found = f"only {name_keys(names or sorted(os.listdir(folder)))}"  # noqa: PTH208
        raise wanted.error(
            f"{folder} holds no JSON, CSV, parquet, Arrow, tar, text or media file, {found}. "
            "Give a data file."
        )
    return found_in(folder, chosen)


def found_in(folder: Path, names: Sequence[str]) -> list[FoundFile]:
    return [FoundFile(folder / name, (folder / name).parent) for name in names]


def files_in(folder: Path) -> list[str]:
    """Lists a folder's files, nearest the top first and then by name, without those of tools."""
    names, folders, seen = list[str](), [""] if folder.is_dir() else [], {folder.resolve()}
    while folders:
        files, below = [], []
        for prefix in folders:
            with os.scandir(folder / prefix) as entries:
                for entry in entries:
                    if is_litter(entry.name):
                        continue
                    if not entry.is_dir():
                        files += [prefix + entry.name] if entry.is_file() or entry.is_symlink() else []
                    elif (real := Path(entry).resolve()) not in seen:
                        seen.add(real)
                        below.append(f"{prefix}{entry.name}/")
        names += sorted(files)
        folders = sorted(below)
    return names


def is_litter(name: str) -> bool:
    """Whether a file or a folder is such as .git, .DS_Store or __MACOSX. A hidden table is not."""
    if name.startswith("."):
        return name.startswith("._") or suffix_of(Path(name)) not in (*TABLE_SUFFIXES, *TAR_SUFFIXES)
    return name in ("__MACOSX", "__pycache__")


def without_descriptions(folder: Path | str, names: Sequence[str], wanted: Selection) -> list[str]:
    """Records all the files as seen, and returns those that may be data."""
    wanted.seen.see(folder, names, _OTHER_KIND)
    hidden = {name for name in names if name.startswith((".", "__")) or "/." in name or "/__" in name}
    wanted.seen.leave(folder, sorted(hidden), "hidden")
    about = {name for name in names if not kind_by_name(name) and _is_description(folder, name)}
    wanted.seen.leave(folder, sorted(each for each in about if not is_prose(each)), "a description of data")
    return [name for name in names if name not in hidden and name not in about]


def without_sidecars(names: Sequence[str]) -> list[str]:
    """The files that are not media, and do not merely describe a shard or a media file of the same name."""
    others = [name for name in names if not kind_by_name(name)]
    described = {_stem(name) for name in names if kind_by_name(name)}
    # img2dataset writes a parquet file beside each shard.
    beside = {
        f"{_stem(name)}.parquet" for name in others if name.lower().endswith((*TAR_SUFFIXES, ".tar.gz"))
    }
    return [name for name in others if name not in beside and not _is_beside(name, described)]


def tables_among(folder: Path | str, names: Sequence[str], wanted: Selection) -> list[str]:
    """The tables at every depth, or the tar shards if one of those lies nearer the top."""
    free = {name: suffix_of(Path(name)) for name in without_sidecars(names)}
    shards = [name for name, suffix in free.items() if suffix in TAR_SUFFIXES]
    tables = [name for name, suffix in free.items() if suffix in TABLE_SUFFIXES]
    tables = _with_rows(folder, _not_outranked(folder, tables, names, wanted), shards, wanted)
    texts = [name for name, suffix in free.items() if suffix == ".txt"]
    texts = [name for name in texts if _depth([name]) == _depth(texts[:1]) < _depth(tables)]
    if isinstance(folder, Path) and len(texts) <= _MOST_FILES_TRIED:
        tables = [name for name in texts if has_header(TextFile.detect(folder / name).head())] + tables
    return shards if _depth(shards) < _depth(tables) else tables


def is_metadata(name: str) -> bool:
    return _stem(name).rpartition("/")[2].lower() == "metadata"


def _is_description(folder: Path | str, name: str) -> bool:
    base = name.rpartition("/")[2].lower()
    if is_prose(base) or _DESCRIPTION.fullmatch(base):
        return True
    if not _DESCRIPTION_OR_DATA.fullmatch(base):
        return False
    if not isinstance(folder, Path):
        return not is_metadata(base)
    # A description is one object, and names no media.
    try:
        head = TextFile.detect(folder / name).head().lstrip()
        is_one = not head.startswith("[") and len(open_rows(folder / name, "auto", name)) <= 1
    except (PlaitError, OSError):
        return not is_metadata(base)
    return is_one and not (is_metadata(base) and "file_name" in head)


def _not_outranked(
    folder: Path | str, tables: Sequence[str], names: Sequence[str], wanted: Selection
) -> list[str]:
    """A metadata file speaks for its folder, and a JSON file named after a media file only annotates that."""
    homes = tuple({name[: name.rfind("/") + 1] for name in tables if is_metadata(name)})
    outranked = {name for name in tables if name.startswith(homes) and not is_metadata(name)}
    wanted.seen.leave(folder, sorted(outranked), "a metadata file gives the rows of its folder")
    top = _depth(tables)
    deeper = [name for name in tables if name.lower().endswith(".json") and name.count("/") > top]
    media = {_stem(name).rpartition("/")[2] for name in names if kind_by_name(name)} if deeper else set()
    outranked |= {name for name in deeper if _stem(name).rpartition("/")[2] in media}
    return [name for name in tables if name not in outranked]


def _with_rows(
    folder: Path | str, tables: Sequence[str], shards: Sequence[str], wanted: Selection
) -> list[str]:
    """Drops the JSON and CSV files that lie beside the data and hold something else, such as a log.

    The data is what is named for training, or else what lies nearest the top. That must be readable.
    """
    splits = sort_names(tables).splits
    named = {name for name in tables if splits[name] == TRAIN and split_in(name)}
    rest = [name for name in tables if splits[name] == TRAIN]
    top = min(_depth(rest), _depth(shards))
    is_typed = bool(shards) or any(name.lower().endswith(_ARROW_SUFFIXES) for name in rest)
    kept, failures, successes = [], Counter[str](), Counter[str]()
    for name in tables:
        is_data = name in named if named else name.count("/") == top and not is_typed
        if is_data or splits[name] != TRAIN or name.lower().endswith(_ARROW_SUFFIXES):
            kept.append(name)
        elif failures[home := name.rpartition("/")[0]] >= _MOST_FILES_TRIED and not successes[home]:
            wanted.seen.leave(folder, [name], "the files before it in its folder hold no rows")
        elif why := wanted.why_no_rows(f"{folder}/{name}"):
            wanted.seen.leave(folder, [name], why)
            failures[home] += 1
        else:
            kept.append(name)
            successes[home] += 1
    # With nothing else to train on, opening them tells the user what is wrong.
    return kept if shards or not {*rest}.isdisjoint(kept) else list(tables)


def _depth(names: Sequence[str]) -> float:
    return min((name.count("/") for name in names), default=float("inf"))


def _is_beside(name: str, media: set[str]) -> bool:
    return name.lower().endswith((".json", ".txt")) and _stem(name) in media


def _stem(name: str) -> str:
    return name.removesuffix(".gz").rpartition(".")[0]


def _media_of_split(folder: Path, names: Sequence[str], wanted: Selection) -> list[str]:
    """The files whose folders put them in the split, or whose own names do, if all media's names give one."""
    free = wanted.unreserved(folder, names)
    names = free if any(map(kind_by_name, free)) else names
    media = list(filter(kind_by_name, names))
    by_name = all(split_in(name.rpartition("/")[2]) for name in media)
    by_name = by_name and len({split_in(name.rpartition("/")[2]) for name in media}) > 1

    def group_of(name: str) -> str:
        home, _, base = name.rpartition("/")
        return f"{home}/{split_in(base)}".lstrip("/") if by_name else home

    groups = list(dict.fromkeys(map(group_of, media)))
    # An image beside several splits belongs to none.
    are_several = len({split_in(group.partition("/")[0]) for group in groups} - {None}) > 1
    candidates = list(filter(None, groups)) if are_several and wanted.split != EVERY else groups
    others = {*groups} - {*wanted.among(folder, candidates, are_titles=True)}
    if not others and wanted.split != EVERY:
        _refuse_lists_of_splits(folder, names, wanted)
    for name in names:
        if (group := group_of(name)) in others:
            wanted.seen.leave(folder, [name], OTHER_SPLIT if split_in(group) else "in no split")
    return [name for name in names if group_of(name) not in others]


def _refuse_lists_of_splits(folder: Path, names: Sequence[str], wanted: Selection) -> None:
    """Food-101 and others keep all their media together, and list the held-out ones in a text file."""
    lists = [name for name in without_sidecars(names) if name.lower().endswith(".txt") and is_held_out(name)]
    stems = {Path(name).stem for name in names if kind_by_name(name)} if lists else set()
    for name in lists:
        lines = TextFile.detect(folder / name).head().splitlines()
        if any(Path(each).stem in stems for line in lines for each in (line, *line.split()[:1])):
            raise wanted.error(
                f"{folder / name} lists media that may be held out. Sort them into train/ and test/, or give "
                f"a metadata file with a `split` column, or take them all with {wanted.key}.split={EVERY}."
            )


def _name_media_without_metadata(
    folder: Path, tables: Sequence[str], names: Sequence[str], wanted: Selection
) -> None:
    """Records the media beside tables. Where folders have metadata files, one without is not read."""
    homes = tuple(name[: name.rfind("/") + 1] for name in tables)
    if media := list(filter(kind_by_name, names)):
        wanted.seen.media[folder] = media
    if all(map(is_metadata, tables)):
        outside = [name for name in media if not name.startswith(homes)]
        if len(outside) < len(media):
            wanted.seen.leave(folder, outside, "in no folder that has a metadata file")
