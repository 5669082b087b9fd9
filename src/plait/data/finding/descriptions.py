"""The small files in which a data set describes itself: a hub card, and what `save_to_disk` writes."""

import re
from pathlib import Path
from typing import Any

import yaml

from plait.core.errors import PlaitError, RowError
from plait.data.containers.json_rows import parse_object
from plait.data.containers.text_file import TextFile
from plait.data.finding.splits import Wanted
from plait.data.rows import Row, as_list, brief, kind_of, name_keys

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)


def read_description(path: Path) -> Row:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return parse_object(TextFile.detect(path).row_text(0, path.stat().st_size))
    except RowError as error:
        problem = str(error).replace("the row", "it")
        raise PlaitError(f"{path} cannot be read: {problem}. Mend it, or remove it.") from None


def saved_files(folder: Path, wanted: Wanted) -> list[Path]:
    """A saved data set's shards, and not the caches that `map` leaves beside them."""
    splits = [str(split) for split in as_list(read_description(folder / "dataset_dict.json").get("splits"))]
    shards = [
        folder / split / str(shard.get("filename"))
        for split in (wanted.choose(splits, folder) if splits else [""])
        for shard in as_list(read_description(folder / split / "state.json").get("_data_files"))
        if isinstance(shard, dict)
    ]
    for shard in shards:
        if not shard.is_file():
            raise wanted.mistake(
                f"{folder} lacks {brief(shard.name)}, which a state.json lists. Save it again."
            )
    return shards


def card_patterns(folder: Path, wanted: Wanted, name: object) -> tuple[list[str], bool]:
    """The files that README.md lists for the subset, if any, and whether they are of one split."""

    def text(value: object) -> str:
        # Aliases can make a short card's list too large to print.
        if isinstance(value, list | dict):
            raise wanted.mistake(f"the README.md of {name} has {kind_of(value)} for a name. Give the files.")
        return str(value)

    configs = {text(each.get("config_name", "default")): each for each in _configs(folder / "README.md")}
    if not configs:
        return [], False
    defaults = [key for key, config in configs.items() if config.get("default") or key == "default"]
    subset = wanted.subset or next(iter(defaults or (configs if len(configs) == 1 else ())), None)
    if subset not in configs:
        raise wanted.mistake(
            f"{name} has the subsets {name_keys(configs)}. Choose one with {wanted.key}.subset."
        )
    listed, below = configs[subset].get("data_files") or "**", configs[subset].get("data_dir") or "."
    splits: dict[str, list[Any]] = {}
    if isinstance(listed, dict) and "path" not in listed:
        listed = [{"split": split, "path": path} for split, path in listed.items()]
    for entry in as_list(listed):
        entry = entry if isinstance(entry, dict) else {"path": entry}
        splits.setdefault(text(entry.get("split", "")), []).extend(as_list(entry.get("path")))
    chosen = [""] if "" in splits else wanted.choose(splits, name)
    patterns = [Path(text(below), text(pattern)) for split in chosen for pattern in splits[split]]
    if any(pattern.is_absolute() or ".." in pattern.parts for pattern in patterns):
        raise wanted.mistake(f"the README.md of {name} lists files outside it. Give the files themselves.")
    return [pattern.as_posix() for pattern in patterns], "" not in splits


def _configs(card: Path) -> list[Row]:
    text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    if not (match := _FRONT_MATTER.match(text)):
        return []
    try:
        header = yaml.safe_load(match[1])
    except (yaml.YAMLError, ValueError, RecursionError):
        raise PlaitError(f"{card} opens with YAML that is not valid. Mend it, or give the files.") from None
    configs = as_list(header.get("configs")) if isinstance(header, dict) else []
    return [config for config in configs if isinstance(config, dict)]
