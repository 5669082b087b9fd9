"""The small files in which a data set describes itself: a hub card, and what `save_to_disk` writes."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from plait.core.errors import PlaitError, RowError
from plait.data.discovery.patterns import files_below
from plait.data.discovery.splits import Selection
from plait.data.files.json_rows import parse_object
from plait.data.files.rows import Row, as_list, brief, kind_of, name_keys
from plait.data.files.text_file import decoded

CARDS = (".huggingface.yaml", "README.md")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)


def read_description(path: Path) -> Row:
    """Parses a small JSON file. The result is empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return parse_object(decoded(path.read_bytes(), "it"))
    except RowError as error:
        problem = str(error).replace("the row", "it")
        raise PlaitError(f"{path} cannot be read: {problem}. Fix it, or remove it.") from None


def saved_files(folder: Path, wanted: Selection) -> list[Path]:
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
            raise wanted.error(
                f"{folder} lacks {brief(shard.name)}, which a state.json lists. Save it again."
            )
    return shards


@dataclass(frozen=True)
class Config:
    """Where a card puts one subset's files."""

    folder: str = ""
    patterns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The patterns of each split, relative to that folder. Those in no split are under the empty name."""

    def chosen(self, wanted: Selection, name: object) -> list[str]:
        splits = {split or "train": listed for split, listed in self.patterns.items()}
        return [pattern for split in wanted.choose(splits, name) for pattern in splits[split]]

    def files(self, folder: Path, wanted: Selection, name: object) -> list[str]:
        """The wanted split's files below `folder`. A pattern may match nothing, but a name must exist."""
        patterns, names = self.chosen(wanted, name), []
        for pattern in patterns:
            matched = sorted(file.relative_to(folder).as_posix() for file in files_below(folder, pattern))
            if not (matched or glob.has_magic(pattern)):
                raise wanted.error(f"{name} lacks {pattern}, which its README.md lists. Give the files.")
            names += [each for each in matched if f"/{each}".count("/__") <= f"/{pattern}".count("/__")]
        if not names:
            raise wanted.error(
                f"{name} lacks {name_keys(patterns)}, which its README.md lists. Give the files."
            )
        return list(dict.fromkeys(names))


def card_config(folder: Path, wanted: Selection, name: object) -> Config | None:
    """The config of the wanted subset, if the folder has a dataset card with any."""

    def text(value: object) -> str:
        # Aliases can make a short card's list too large to print.
        if isinstance(value, list | dict):
            raise wanted.error(f"the README.md of {name} has {kind_of(value)} for a name. Give the files.")
        return str(value)

    def within(value: object) -> str:
        if (path := Path(text(value))).is_absolute() or ".." in path.parts:
            raise wanted.error(f"the README.md of {name} lists files outside it. Give the files themselves.")
        return path.as_posix()

    configs = {text(each.get("config_name", "default")): each for each in _configs(folder)}
    if not configs:
        return None
    defaults = [key for key, config in configs.items() if config.get("default") or key == "default"]
    subset = wanted.subset or next(iter(defaults or (configs if len(configs) == 1 else ())), None)
    if subset not in configs:
        raise wanted.error(
            f"{name} has the subsets {name_keys(configs)}. Choose one with {wanted.key}.subset."
        )
    listed, splits = configs[subset].get("data_files"), dict[str, list[str]]()
    if isinstance(listed, dict) and "path" not in listed:
        listed = [{"split": split, "path": path} for split, path in listed.items()]
    for entry in as_list(listed):
        entry = entry if isinstance(entry, dict) else {"path": entry}
        splits.setdefault(text(entry.get("split", "")), []).extend(map(within, as_list(entry.get("path"))))
    return Config(within(configs[subset].get("data_dir") or "."), splits)


def _configs(folder: Path) -> list[Row]:
    """The card's configs. Those in a YAML file of their own outrank those that open the README."""
    for card in (folder / name for name in CARDS):
        text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
        if card.suffix == ".md":
            text = match[1] if (match := _FRONT_MATTER.match(text)) else ""
        try:
            header = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError, RecursionError):
            raise PlaitError(
                f"{card} opens with YAML that is not valid. Fix it, or give the files."
            ) from None
        if isinstance(header, dict) and "configs" in header:
            return [config for config in as_list(header["configs"]) if isinstance(config, dict)]
    return []
