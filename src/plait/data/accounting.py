"""Builds the `Account` of the sources that were opened."""

import os
from collections.abc import Iterator, Sequence

from plait.core.redaction import redact
from plait.data.account import Account, Read, Unread, common_folder
from plait.data.data_files import DataFile
from plait.data.discovery.row_splits import SomeRows
from plait.data.discovery.seen_files import identity
from plait.data.discovery.split_names import is_held_out
from plait.data.files.archives import Archives
from plait.data.files.folder_rows import FolderRows
from plait.data.files.rows import name_keys
from plait.data.media.opening import kind_by_name
from plait.data.sources import File, OpenSource, identity_of


def account_of(trained: Sequence[OpenSource], held_out: Sequence[OpenSource]) -> Account:
    """A file that one source leaves out and another reads counts as read."""
    sources = [*trained, *held_out]
    read = [
        Read(key, redact(file.name), len(file))
        for key, own in (("data.path", trained), ("data.validation", held_out))
        for source in own
        for file in source.files
    ]
    reasons = {name: why for source in reversed(sources) for name, why in source.seen.reasons.items()}
    used = {name for source in sources for file in source.files for name in _used(file)} if reasons else set()
    left = reasons.keys() - used
    # A path may lead through a link. Media are too many to follow each.
    real = {identity_of(file) for source in sources for file in source.files} if left else set()
    left = {name for name in left if kind_by_name(name) or identity(name) not in real}
    unread = [Unread(redact(name), reasons[name]) for name in sorted(left)]
    # Training sees every split of a file that it shares with validation.
    shared = {identity(each.file) for each in read if each.key == "data.path"} if held_out else set()
    unread += [each for source in trained for each in source.other_rows]
    unread += [each for source in held_out for each in source.other_rows if identity(each.file) not in shared]
    return Account(read, unread, [caution for source in trained for caution in _cautions(source)])


def _used(file: File) -> Iterator[str]:
    """The file itself, the archives that hold its media, and in a folder of media each row's files."""
    yield file.name
    root = file.context.media_root if isinstance(file, DataFile) else file.opener.root
    if isinstance(root, Archives):
        yield from map(str, root.paths)
    if isinstance(file, DataFile):
        rows = file.rows.whole if isinstance(file.rows, SomeRows) else file.rows
        if isinstance(rows, FolderRows):
            for name in map(os.fsdecode, rows.names.tolist()):
                yield f"{file.path}/{name}"
                yield from (f"{file.path}/{name.rpartition('.')[0]}.{ending}" for ending in rows.endings)


def _cautions(source: OpenSource) -> Iterator[str]:
    if all(isinstance(file, DataFile) and file.seeks_root for file in source.files):
        for home, media in source.seen.media.items():
            yield (
                f"Not read, unless a row names them, which no sampled row does: the {len(media):,} media "
                f"in {home}, such as {name_keys(media[:3])}"
            )
    names = [file.name for file in source.files]
    folder = common_folder(names)
    names = [name.removeprefix(folder).partition("?")[0] for name in names]
    is_named = len(names) == 1 and str(source.settings.path).endswith(names[0])
    if not (source.settings.split or is_named) and (doubtful := list(filter(is_held_out, names))):
        yield (
            f"Trained on, though the name may mean held-out data: {name_keys(doubtful)}. "
            "If it does, name only the other files in data.path."
        )
