"""Where a file's relative media paths start."""

import os.path
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from plait.core.errors import PlaitError
from plait.core.sample.media_source import Url
from plait.data.discovery.folders import TAR_SUFFIXES
from plait.data.discovery.patterns import matching_files
from plait.data.discovery.usual_folders import UsualFolders
from plait.data.fields.references import MediaRoot
from plait.data.files.archives import Archives, is_tar
from plait.data.files.raw import open_stream
from plait.data.files.registry import suffix_of

_KEY = "data.media_root"


def given_root(location: Path | str) -> MediaRoot:
    """Resolves `data.media_root`, which is a folder, a URL, or tar archives."""
    if isinstance(location, str):
        return Url(location)
    if (path := location.absolute()).is_dir():
        return path
    is_pattern = not path.exists() and any(mark in str(path) for mark in ("*", "?", "[", "{", "_OP_"))
    files = matching_files(path, _KEY) if is_pattern else [path]
    if not all(map(_is_archive, files)):
        raise PlaitError(f"{_KEY}: {path} is not a folder or a tar archive. Give where media paths start.")
    return Archives(files)


def likely_root(
    file: Path, home: Path, paths: Sequence[Path], archives_of: Callable[[tuple[Path, ...]], Archives]
) -> MediaRoot:
    """Guesses a file's media root from some of its media `paths`. If no folder has any, tar files may."""
    names = [path.relative_to(home) for path in paths if path.is_relative_to(home)]
    folders = UsualFolders(file, home, home)
    for name in names:
        if os.path.lexists((folder := folders.folder_of(name)) / name):
            return UsualFolders(file, home, folder)
    beside = home.parent if home.name == "sharded_manifests" else home
    with suppress(OSError, PlaitError):
        listed = beside.iterdir() if names else ()
        if shards := tuple(sorted(path for path in listed if suffix_of(path) in TAR_SUFFIXES)):
            archives = archives_of(shards)
            if any(archives.find(name.as_posix()) for name in names):
                return archives
    return folders


def _is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with open_stream(path) as file:
        return is_tar(file.read(512))
