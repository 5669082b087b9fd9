"""LLaMA-Factory's dataset_info.json, which lists data files and renames their columns."""

from dataclasses import replace
from pathlib import Path

from plait.data.discovery.descriptions import read_description
from plait.data.discovery.found import FoundFile
from plait.data.discovery.splits import Selection
from plait.data.files.rows import Row, name_keys

NAME = "dataset_info.json"
_FOLDERS_ABOVE = 3


def listed_paths(folder: Path, wanted: Selection) -> list[Path]:
    """The paths of the entries in `subset`, or else of all entries whose files exist."""
    entries = entries_in(folder)
    if not (entries and wanted.subset):
        paths = (folder / entry["file_name"] for entry in entries.values())
        return [path for path in dict.fromkeys(paths) if path.exists()]
    if not set(_subsets(wanted)) <= entries.keys():
        raise wanted.error(
            f"{folder / NAME} has files for {name_keys(entries)}. Choose among them with {wanted.key}.subset."
        )
    return [folder / entries[name]["file_name"] for name in _subsets(wanted)]


def absent(folder: Path) -> list[str]:
    names = (entry["file_name"] for entry in entries_in(folder).values())
    return [name for name in names if not (folder / name).exists()]


def described(found: FoundFile, wanted: Selection) -> FoundFile:
    """Adds the columns of the entry that names the file or its folder, if there is one."""
    for folder in list(found.path.parents)[:_FOLDERS_ABOVE]:
        entries = {
            name: _columns(entry)
            for name, entry in entries_in(folder).items()
            if folder / entry["file_name"] in (found.path, found.path.parent)
            and (not wanted.subset or name in _subsets(wanted))
        }
        if entries:
            first, *others = entries.values()
            if any(other != first for other in others):
                raise wanted.error(
                    f"{folder / NAME} describes {found.path.name} in several ways: {name_keys(entries)}. "
                    f"Choose one with {wanted.key}.subset."
                )
            return replace(found, home=folder, columns=first)
    return found


def _subsets(wanted: Selection) -> list[str]:
    return [name.strip() for name in (wanted.subset or "").split(",")]


def entries_in(folder: Path) -> dict[str, Row]:
    """Hugging Face writes a file of the same name, in which nothing has a `file_name`."""
    return {
        name: entry
        for name, entry in read_description(folder / NAME).items()
        if isinstance(entry, dict) and isinstance(entry.get("file_name"), str)
    }


def _columns(entry: Row) -> dict[str, str]:
    sections = [section for key in ("columns", "tags") if isinstance(section := entry.get(key), dict)]
    return {
        "input" if name == "query" else name: column
        for section in sections
        for name, column in section.items()
        if isinstance(column, str) and column
    }
