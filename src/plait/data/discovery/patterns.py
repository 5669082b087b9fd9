"""Names with braces and wildcards, as the files that they stand for."""

import glob
import re
from itertools import islice
from pathlib import Path

from plait.core.errors import PlaitError
from plait.data import limits

_RANGE = re.compile(r"\{(-?\d{1,99})\.\.(-?\d{1,99})")


def expand_braces(pattern: str, key: str) -> list[str]:
    # NeMo spells braces so, to get them past a shell.
    pattern = pattern.replace("_OP_", "{").replace("_CL_", "}") if "_OP_" in pattern else pattern
    if "{" not in pattern:
        return [pattern]
    from braceexpand import braceexpand

    too_many = PlaitError(f"{key}: {pattern} stands for more than {limits.PATTERN_NAMES:,} names.")
    # The library lists a whole range before it gives the first name.
    if any(abs(int(last) - int(first)) >= limits.PATTERN_NAMES for first, last in _RANGE.findall(pattern)):
        raise too_many
    try:
        names = list(islice(braceexpand(pattern, escape=False), limits.PATTERN_NAMES + 1))
    except ValueError:  # The braces do not pair up, and so are part of the name.
        return [pattern]
    if len(names) > limits.PATTERN_NAMES:
        raise too_many
    return names


def matching_files(pattern: Path, key: str) -> list[Path]:
    """Every name in braces must match a file: a missing shard is not passed over."""
    # The folders that exist are taken literally, since their names may hold brackets.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    files: list[Path] = []
    for name in expand_braces(str(pattern.relative_to(root)), key):
        if not (matched := files_below(root, name)):
            problem = "matches no file" if set("*?[") & set(name) else "does not exist"
            raise PlaitError(
                f"{key}: {root / name} {problem}. Give a data file, a folder of them or a pattern."
            )
        files += matched
    return files


def matching_folders(pattern: Path, key: str) -> list[Path]:
    """The folders that the pattern matches, and whose files it passes over."""
    if "**" in str(pattern):
        return []
    root = next(parent for parent in pattern.parents if parent.is_dir())
    return sorted(
        root / folder
        for name in expand_braces(str(pattern.relative_to(root)), key)
        for folder in glob.glob(f"{name}/", root_dir=root)  # noqa: PTH207
    )


def files_below(root: Path, pattern: str) -> list[Path]:
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(root / name for name in names if (root / name).is_file())
