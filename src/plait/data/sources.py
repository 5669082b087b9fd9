"""A source's files, each either opened or only counted, and cut down to the rows of its split."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from plait.core.errors import PlaitError
from plait.core.redaction import is_redacted, redact
from plait.data.account import Unread, common_folder
from plait.data.data_files import DataFile, Opener, explaining
from plait.data.discovery.find import find_files
from plait.data.discovery.found import FoundFile
from plait.data.discovery.media_roots import given_root
from plait.data.discovery.row_splits import SomeRows, choose_splits, names_in, numbers_in
from plait.data.discovery.seen_files import SeenFiles, identities, identity
from plait.data.discovery.split_names import TRAIN, is_held_out
from plait.data.discovery.splits import EVERY, NoSplitsByName, Selection
from plait.data.files.archives import Archives
from plait.data.files.arrow_rows import forget_decoded
from plait.data.files.folder_rows import FolderRows
from plait.data.files.rows import name_keys
from plait.data.media.opening import kind_by_name
from plait.data.remote.lazy_shards import LazyFile, lazy_files, why_no_rows
from plait.data.remote.shard_listing import local_shards, stored_shards
from plait.data.remote.storage import is_object
from plait.recipe import DataSettings, SourceSettings

File = DataFile | LazyFile
Taken = Mapping[str, Sequence[str] | None]
"""The splits that are read of each file, by its identity. None is the whole file."""


@dataclass
class OpenSource:
    settings: SourceSettings
    files: list[File] = field(default_factory=list)
    seen: SeenFiles = field(default_factory=SeenFiles)
    taken: dict[str, Sequence[str] | None] = field(default_factory=dict)
    other_rows: list[Unread] = field(default_factory=list)
    """The rows of its files that are in other splits."""


def open_source(source: SourceSettings, settings: DataSettings, reserved: Taken | None) -> OpenSource:
    """`reserved` is what validation has taken, or None if this source is for validation."""
    opened, cache_bytes = OpenSource(source), int(settings.cache_gb * 1e9)
    key = "data.validation" if reserved is None else "data.path"
    for location in (source.path, source.media_root):
        if isinstance(location, str) and is_redacted(location):
            raise PlaitError(f"{key}: {location} was stored without its secrets. Give the whole URL again.")
    with explaining(source.path):
        root = given_root(source.media_root) if source.media_root else None
    opener = Opener(source, root, settings.image.max_pixels, for_validation=reserved is None)
    wanted = Selection(
        key,
        source.subset,
        source.split,
        opener.for_validation,
        {name for name, splits in (reserved or {}).items() if splits is None},
        partial(why_no_rows, opener=opener, cache_bytes=cache_bytes),
        opened.seen,
    )
    try:
        files, is_chosen = _files(opener, wanted, cache_bytes), bool(source.split)
    except NoSplitsByName:
        files, is_chosen = _files(opener, replace(wanted, split=EVERY), cache_bytes), False
        if all(file.splits is None for file in files):
            raise
    _keep_split(opened, files, wanted, reserved or {}, is_chosen=is_chosen)
    if not opened.files:
        raise _nothing_left(source)
    return opened


def identity_of(file: File) -> str:
    """A download is known by its copy, since redaction may give two URLs one name."""
    return identity(file.name if isinstance(file, LazyFile) else str(file.path))


def _files(opener: Opener, wanted: Selection, cache_bytes: int) -> list[File]:
    path, archives_of = opener.source.path, cache(Archives)
    with explaining(path):
        if isinstance(path, Path):
            shards = local_shards(path.absolute(), wanted)
        else:
            shards = stored_shards(path, wanted) if is_object(path) else {}
        every = [] if shards else find_files(path, wanted)
    shards = {name: size for name, size in shards.items() if _is_free(name, wanted)}
    every = [free for found in every if (free := _free_part(found, wanted))]
    if not (shards or every):
        raise _nothing_left(opener.source)
    files = list[File](lazy_files(shards, opener, cache_bytes))
    for found in every:
        if file := opener.open(found, archives_of):
            files.append(file)
        # This process may never read a row again.
        forget_decoded()
    # An empty shard among others is harmless, and some exporters write them.
    if not files:
        name = every[-1].name if every else path
        raise PlaitError(f"{name} is empty: it has no rows. Fill it, or leave it out of {wanted.key}.")
    empty = {*shards, *(found.name for found in every)} - {file.name for file in files}
    wanted.seen.reasons |= dict.fromkeys(sorted(empty), "empty")
    return files


def _is_free(name: str, wanted: Selection) -> bool:
    return not wanted.reserved or identity(name) not in wanted.reserved


def _free_part(found: FoundFile, wanted: Selection) -> FoundFile | None:
    if not found.listing:
        return found if _is_free(str(found.path), wanted) else None
    free = wanted.unreserved(found.path, found.listing)
    return replace(found, listing=free) if any(map(kind_by_name, free)) else None


def _nothing_left(source: SourceSettings) -> PlaitError:
    return PlaitError(
        f"data.validation takes every row of {source.path}, which data.path names too, so none is left to "
        "train on. Move the validation rows to a file of their own, or mark them in a `split` column, "
        "or train without validation: data.validation=null."
    )


def _keep_split(
    opened: OpenSource, files: Sequence[File], wanted: Selection, reserved: Taken, *, is_chosen: bool
) -> None:
    """`is_chosen` says that the files' names have met the source's `split` already."""
    any_has_splits = any(file.splits is not None for file in files)
    folder = common_folder([file.name for file in files])

    def splits_of(file: File) -> list[str]:
        """Beside files with the column, one without it is for training, unless it was chosen by name."""
        if file.splits is not None:
            return names_in(file.splits)
        return (
            [""] if any_has_splits and not (is_chosen or is_held_out(file.name.removeprefix(folder))) else []
        )

    splits = list(map(splits_of, files))
    every = dict.fromkeys(name for own in splits for name in own)
    chosen = choose_splits(every, wanted, opened.settings.path, is_chosen=is_chosen) if every else []
    for file, own in zip(files, splits, strict=True):
        elsewhere = (own and reserved.get(identity_of(file))) or ()
        kept = [name for name in own if name in chosen and name not in elsewhere]
        if own and not kept:
            opened.seen.reasons[file.name] = _in_splits(own)
        elif kept == own:
            opened.files.append(file)
            opened.taken |= dict.fromkeys(_identities(file) if wanted.for_validation else ())
        else:
            opened.files.append(_with_only(file, kept))
            opened.taken[identity_of(file)] = kept
            for name in (name for name in own if name not in (*kept, *elsewhere)):
                rows = len(numbers_in(file.splits, [name]))
                opened.other_rows.append(Unread(redact(file.name), _in_splits([name]), rows))


def _in_splits(names: Sequence[str]) -> str:
    return f"in the split {name_keys(name or TRAIN for name in names)}"


def _with_only(file: File, splits: Sequence[str]) -> File:
    numbers = numbers_in(file.splits, splits)
    if isinstance(file, LazyFile):
        return file.with_only(numbers)
    return replace(file, rows=SomeRows(file.rows, numbers))


def _identities(file: File) -> list[str]:
    """A file's identity or, in a folder of media, those of the rows' files."""
    if isinstance(file, DataFile) and isinstance(file.rows, FolderRows):
        return identities(file.path, map(os.fsdecode, file.rows.names.tolist()))
    return [identity_of(file)]
