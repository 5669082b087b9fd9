"""From what a recipe names to the files that hold the rows."""

import os.path
from dataclasses import replace
from pathlib import Path
from urllib.parse import urljoin

from plait.core.media_source import Url
from plait.data.downloads import fetch_data
from plait.data.finding import dataset_info, hub
from plait.data.finding.descriptions import card_patterns, saved_files
from plait.data.finding.folders import among, in_folder
from plait.data.finding.found import Found
from plait.data.finding.patterns import expand_braces, files_below, matching_files
from plait.data.finding.splits import EVERY, Wanted
from plait.data.media import kind_by_name, unreadable


def find_files(location: Path | str, wanted: Wanted) -> list[Found]:
    if isinstance(location, str):
        if "://" in location and not location.startswith(hub.SCHEME):
            refuse_choices(location, wanted)
            return [_fetched(url, wanted) for url in expand_braces(location, wanted.key)]
        location = hub.download(location, wanted)
    path = location.absolute()
    if path.name == dataset_info.NAME and path.is_file():
        path = path.parent
    if path.is_dir():
        return [dataset_info.described(found, wanted) for found in _in_folder(path, wanted)]
    files = [dataset_info.described(found, wanted) for found in _named(path, wanted)]
    refuse_choices(path, replace(wanted, subset=None) if any(found.columns for found in files) else wanted)
    return files


def refuse_choices(location: object, wanted: Wanted) -> None:
    if name := "split" if wanted.split else "subset" if wanted.subset else None:
        raise wanted.mistake(f"{name} chooses within a folder or a hub data set, and {location} is neither.")


def _fetched(url: str, wanted: Wanted) -> Found:
    try:
        return Found(fetch_data(url), Url(urljoin(url, ".")), url)
    except (OSError, ValueError) as error:
        raise wanted.mistake(f"{url} {unreadable(error)}.") from None


def _named(path: Path, wanted: Wanted) -> list[Found]:
    if path.is_file():
        return [Found(path, path.parent)]
    if path.exists():
        raise wanted.mistake(f"{path} is not a regular file. Save the rows to a file first.")
    files = matching_files(path, wanted.key)
    if len(files) > 1 and any(kind_by_name(file.name) for file in files):
        root = Path(os.path.commonpath(files))
        return [Found(root, root, listing=[file.relative_to(root).as_posix() for file in files])]
    return [Found(file, file.parent) for file in files]


def _in_folder(folder: Path, wanted: Wanted) -> list[Found]:
    if listed := dataset_info.listed_paths(folder, wanted):
        # Without a subset, the files' names tell the test sets from the rest.
        if not wanted.subset or wanted.split:
            listed = list(wanted.among({path: path.name for path in listed}, folder))
        whole = replace(wanted, subset=None, split=EVERY)
        return [found for path in listed for found in (in_folder if path.is_dir() else _named)(path, whole)]
    patterns, are_one_split = card_patterns(folder, wanted, folder)
    if patterns:
        names = [
            file.relative_to(folder).as_posix() for each in patterns for file in files_below(folder, each)
        ]
        if not names:
            raise wanted.mistake(f"{folder} lacks {patterns[0]}, which its README.md lists. Give the files.")
        return among(
            folder, list(dict.fromkeys(names)), replace(wanted, split=EVERY) if are_one_split else wanted
        )
    if wanted.subset and not (folder := folder / wanted.subset).is_dir():
        raise wanted.mistake(f"the subset {wanted.subset} is neither in a README.md nor the folder {folder}.")
    if shards := saved_files(folder, wanted):
        return [Found(shard, folder) for shard in shards]
    return in_folder(folder, wanted)
