"""A source's files, each either opened or only counted."""

from functools import cache
from pathlib import Path

from plait.core.errors import PlaitError
from plait.core.redaction import is_redacted
from plait.data.archives import Archives
from plait.data.containers.arrow_rows import forget_decoded
from plait.data.data_files import DataFile, Opener, explaining
from plait.data.finding import find_files
from plait.data.finding.media_roots import given_root
from plait.data.finding.splits import Wanted
from plait.data.shards.lazy_files import LazyFile, lazy_files
from plait.data.shards.listing import local_shards, stored_shards
from plait.data.storage import is_object
from plait.recipe import DataSettings, SourceSettings

File = DataFile | LazyFile


def open_source(source: SourceSettings, settings: DataSettings, *, validation: bool) -> list[File]:
    wanted = Wanted("data.validation" if validation else "data.path", source.subset, source.split, validation)
    path, files, archives_of = source.path, list[File](), cache(Archives)
    for location in (path, source.media_root):
        if isinstance(location, str) and is_redacted(location):
            raise wanted.mistake(f"{location} was stored without its secrets. Give the whole URL again.")
    with explaining(path):
        if isinstance(path, Path):
            shards = local_shards(path.absolute(), wanted)
        else:
            shards = stored_shards(path, wanted) if is_object(path) else {}
        every = [] if shards else find_files(path, wanted)
        root = given_root(source.media_root) if source.media_root else None
    opener = Opener(source, root, settings.image.max_pixels)
    files += lazy_files(shards, opener, int(settings.cache_gb * 1e9))
    for found in every:
        if file := opener.open(found, archives_of):
            files.append(file)
        # This process may never read a row again.
        forget_decoded()
    # An empty shard among others is harmless, and some exporters write them.
    if not files:
        name = every[-1].name if every else path
        raise PlaitError(f"{name} is empty: it has no rows. Fill it, or leave it out of {wanted.key}.")
    return files
