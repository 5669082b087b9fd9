"""Tells plait's own files in a run's folder from the user's, which it never deletes."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain, count
from os.path import lexists
from pathlib import Path

INVENTORY = ".plait-results.json"
_IN_A_CHECKPOINT = re.compile(
    r"(damaged-)?checkpoints/step-[0-9]+/"
    r"((weights|exp_avg|exp_avg_sq)-[0-9]+\.safetensors|index\.json|checkpoint\.json)"
)


def inventory_of(results: Mapping[str, Path]) -> str:
    """What `INVENTORY` holds once each of these files has been renamed to its key."""
    return json.dumps({name: _stamp(file) for name, file in results.items()}, indent=1)


def foreign_files(path: Path, run: Path, logs: Collection[str]) -> list[Path]:
    """The files at or below `path` that plait did not write. An edited result counts as the user's."""
    inventory = {}
    with suppress(FileNotFoundError, ValueError, TypeError):
        inventory = dict(json.loads((run / INVENTORY).read_bytes()))

    def is_own(file: Path) -> bool:
        name = file.relative_to(run).as_posix()
        by_name = name in logs or (_IN_A_CHECKPOINT.fullmatch(name) and _is_in_a_checkpoint(file))
        return not file.is_symlink() and bool(by_name or inventory.get(name) == _stamp(file))

    return [file for file in files_in(path) if not is_own(file)]


def files_in(path: Path) -> Iterator[Path]:
    """Yields the files at or below `path`. A link counts as a file, and is not followed."""
    if path.is_dir() and not path.is_symlink():
        for each in sorted(path.iterdir()):
            yield from files_in(each)
    elif lexists(path):
        yield path


def move_beside(files: Collection[Path], source: Path, target: Path) -> Path:
    """Moves files to the same places below `target`, or a numbered one if it exists. Returns that folder."""
    numbered = (target.with_name(f"{target.name}-{number}") for number in count(2))
    target = next(each for each in chain([target], numbered) if not lexists(each))
    for file in files:
        (place := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        file.rename(place)
    return target


def _is_in_a_checkpoint(file: Path) -> bool:
    """Even a damaged one has some of its tensors, where a user's folder of the same name has none."""
    return any(file.parent.glob("*.safetensors"))


def _stamp(file: Path) -> list[int]:
    """A checksum would read a large model once more, and again to delete it."""
    found = file.stat()
    return [found.st_size, found.st_mtime_ns]
