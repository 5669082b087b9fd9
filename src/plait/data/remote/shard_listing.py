"""The shards that a source names, each with its rows where a manifest gives them."""

import fnmatch
import os
from functools import cache
from pathlib import Path

from plait.core.sampler.row_order import WINDOW
from plait.data.discovery.find import refuse_choices
from plait.data.discovery.folders import (
    files_in,
    is_litter,
    tables_among,
    without_descriptions,
    without_sidecars,
)
from plait.data.discovery.patterns import expand_braces
from plait.data.discovery.splits import Selection
from plait.data.files.registry import CSV_SUFFIXES, JSON_SUFFIXES, suffix_of
from plait.data.remote import storage
from plait.data.remote.shard_manifests import listed_sizes

_TAR_ENDINGS, _PARQUET_ENDING = (".tar", ".tgz", ".tar.gz"), ".parquet"
_WILDCARDS = frozenset("*?[")


def is_parquet(name: str) -> bool:
    return name.lower().endswith(_PARQUET_ENDING)


def is_shard(name: str) -> bool:
    return name.lower().endswith((*_TAR_ENDINGS, _PARQUET_ENDING))


def stored_shards(location: str, wanted: Selection) -> dict[str, int | None]:
    """Nothing is listed where the names are spelled out."""
    sizes_in, urls = cache(listed_sizes), []
    names = expand_braces(location, wanted.key)
    if not names[1:] and _WILDCARDS.isdisjoint(location) and not _holds_rows(location):
        folder = "/".join(filter(None, (location.rstrip("/"), wanted.subset)))
        inside = _files_below(folder, list(sizes_in(folder)), wanted)
        urls = [f"{folder}/{name}" for name in wanted.among(folder, inside)]
    else:
        refuse_choices(location, wanted)
        for name in names:
            if not (matched := [name] if _WILDCARDS.isdisjoint(name) else storage.matching(name)):
                raise wanted.error(f"{name} matches no file. Check the pattern.")
            urls += matched
        urls = wanted.among_matches(location, urls)
    places = {url: url.rpartition("/") for url in urls}
    return {url: sizes_in(folder).get(name) for url, (folder, _, name) in places.items()}


def local_shards(path: Path, wanted: Selection) -> dict[str, int | None]:
    """Local shards with their sizes, if they are many and all in a manifest. Others are opened at once."""
    folder = path if path.is_dir() else path.parent
    if wanted.subset or not folder.is_dir() or path.is_file():
        return {}
    visible = sorted(name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
    present = list(filter(is_shard, visible))
    if len(present) <= WINDOW or not (sizes := listed_sizes(folder)):
        return {}
    if path == folder:
        free = without_descriptions(folder, files_in(folder), wanted)
        names = wanted.among(folder, _of_one_kind(list(filter(is_shard, free))))
    else:
        refuse_choices(path, wanted)
        names = [name for each in expand_braces(path.name, wanted.key) for name in _matched(each, visible)]
        matches = wanted.among_matches(str(path), [f"{folder}/{name}" for name in names])
        names = [match.rpartition("/")[2] for match in matches]
    if not sizes.keys() & set(present) >= set(names):
        return {}
    return {f"{folder}{os.sep}{name}": sizes[name] for name in names}


def _matched(pattern: str, names: list[str]) -> list[str]:
    """The pattern itself if it matches nothing, so that it is reported as any missing file is."""
    return [pattern] if _WILDCARDS.isdisjoint(pattern) else fnmatch.filter(names, pattern) or [pattern]


def _holds_rows(name: str) -> bool:
    return is_shard(name) or suffix_of(Path(name)) in (*JSON_SUFFIXES, *CSV_SUFFIXES, ".arrow", ".txt")


def _files_below(folder: str, listed: list[str], wanted: Selection) -> list[str]:
    """The data files below a folder, as on a disk. `listed` are its manifest's shards, which come first."""
    try:
        names = [url[len(folder) + 1 :] for url in storage.matching(f"{folder}/**")]
    except storage.Absent:
        if not listed:
            raise
        wanted.seen.leave(folder, ["*"], "any that the manifest omits, since the folder may not be listed")
        return listed
    names = without_descriptions(
        folder, [name for name in names if not any(map(is_litter, name.split("/")))], wanted
    )
    if listed:
        return list(dict.fromkeys([*listed, *_of_one_kind([*listed, *filter(is_shard, names)])]))
    # Rows in a bucket cannot name media inside archives, so tar files there are shards.
    tars = [name for name in names if name.lower().endswith(_TAR_ENDINGS)]
    texts = [name for name in without_sidecars(names) if suffix_of(Path(name)) == ".txt"]
    if not (tables := tars or tables_among(folder, names, wanted) or texts):
        raise wanted.error(f"{folder} is no folder with tar, parquet, JSON or CSV files. Check the name.")
    return tables


def _of_one_kind(shards: list[str]) -> list[str]:
    """img2dataset writes a parquet file beside each tar shard."""
    return [name for name in shards if not is_parquet(name)] or shards
