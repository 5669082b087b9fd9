"""The files beside a folder's shards that say how many rows each has."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from plait.core.errors import PlaitError, RowError
from plait.data.files.json_rows import parse_object
from plait.data.files.text_file import decoded
from plait.data.remote.storage import OPENING_PATIENCE_SECONDS, Absent, ask

Sizes = Iterable[tuple[Any, Any]]


def _timm(manifest: Any) -> Sizes:
    for split in manifest["splits"].values():
        yield from zip(split["filenames"], split["shard_lengths"], strict=True)


def _wids(manifest: Any) -> Sizes:
    return ((shard["url"], shard["nsamples"]) for shard in manifest["shardlist"])


_FORMS: dict[str, Callable[[Any], Sizes]] = {
    "sizes.json": dict.items,
    "_info.json": _timm,
    "wids-meta.json": _wids,
}


def listed_sizes(folder: Path | str) -> dict[str, int]:
    """The number of rows by the name of the shard. Empty if the folder has no manifest."""
    for name, form in _FORMS.items():
        if (raw := _content(file := f"{folder}/{name}", is_local=isinstance(folder, Path))) is None:
            continue
        try:
            manifest = parse_object(decoded(raw, name))
            sizes = {shard.rpartition("/")[2]: int(str(rows)) for shard, rows in form(manifest)}
            if all(0 <= rows < 2**40 for rows in sizes.values()):
                return sizes
        except (RowError, ValueError, TypeError, KeyError, AttributeError):
            pass
        raise PlaitError(f"{file} does not give each shard a whole number of rows. Fix it, or remove it.")
    return {}


def _content(file: str, *, is_local: bool) -> bytes | None:
    if is_local:
        return Path(file).read_bytes() if Path(file).is_file() else None
    with suppress(Absent):
        return ask(file, lambda store: store.cat_file(file), OPENING_PATIENCE_SECONDS)
    return None
