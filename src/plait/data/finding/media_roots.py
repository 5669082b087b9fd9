"""Where a file's relative media paths start."""

import os.path
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from plait.core.errors import PlaitError
from plait.core.media_source import Url
from plait.data.archives import Archives, is_tar
from plait.data.containers import suffix_of
from plait.data.files import open_stream
from plait.data.finding.folders import TAR_SUFFIXES
from plait.data.finding.patterns import matching_files
from plait.data.references import MediaRoot

_KEY = "data.media_root"
_USUAL_FOLDERS = (
    *("images", "image", "imgs", "img", "videos", "video"),
    *("audio", "audios", "clips", "wavs", "wav", "media"),
)


def given_root(location: Path | str) -> MediaRoot:
    """A folder, a URL, or tar archives."""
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
    """`paths` are some of its media, taken from `home`. If none is there, one usual place may hold them."""
    names = [path.relative_to(home) for path in paths if path.is_relative_to(home)]

    def holds(folder: Path) -> bool:
        return any(os.path.lexists(folder / name) for name in names)

    if not names or holds(home):
        return home
    # COCO has annotations/captions_train2017.json, and train2017/ or images/train2017/ beside annotations/.
    own = dict.fromkeys((stem := file.name.partition(".")[0], stem.rpartition("_")[2]))
    named = [
        top / between / name for top in (home, home.parent) for between in ("", "images") for name in own
    ]
    usual = [home / spelled for name in _USUAL_FOLDERS for spelled in (name, name.title())]
    usual += [home.parent / "images"] * (home.name == "annotations")
    for folders in (named, usual):
        # Links, and file systems that ignore case, give one folder several names.
        if len(holding := {folder.stat().st_ino: folder for folder in folders[::-1] if holds(folder)}) == 1:
            return next(iter(holding.values()))
    beside = home.parent if home.name == "sharded_manifests" else home
    with suppress(OSError, PlaitError):
        if shards := tuple(sorted(path for path in beside.iterdir() if suffix_of(path) in TAR_SUFFIXES)):
            archives = archives_of(shards)
            if any(archives.find(name.as_posix()) for name in names):
                return archives
    return home


def _is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with open_stream(path) as file:
        return is_tar(file.read(512))
