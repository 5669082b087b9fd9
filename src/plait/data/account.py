"""What was read of the files that a recipe names, and what was not."""

import os.path
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

_MOST_NAMED = 12


@dataclass(frozen=True)
class Read:
    key: str
    """The recipe key: `data.path` or `data.validation`."""
    file: str
    rows: int


@dataclass(frozen=True)
class Unread:
    file: str
    reason: str
    rows: int | None = None
    """The number of rows that were left out, or None for the whole file."""


@dataclass(frozen=True)
class Account:
    read: Sequence[Read] = ()
    unread: Sequence[Unread] = ()
    cautions: Sequence[str] = ()

    @classmethod
    def of(cls, plain: Mapping[str, Any]) -> Self:
        """Rebuilds an account from what `asdict` gives."""
        read, unread = [Read(**each) for each in plain["read"]], [Unread(**each) for each in plain["unread"]]
        return cls(read, unread, plain["cautions"])

    def lines_of_read(self) -> Iterator[str]:
        for key in dict.fromkeys(each.key for each in self.read):
            own = [each for each in self.read if each.key == key]
            rows = _count(sum(each.rows for each in own), "row")
            yield f"Read for {key}: {rows} from {_listed([each.file for each in own])}"

    def warnings(self) -> Iterator[str]:
        by_reason = defaultdict(list)
        for each in self.unread:
            by_reason[each.reason, each.rows is None].append(each)
        for (reason, is_whole), own in by_reason.items():
            rows = "" if is_whole else f"{_count(sum(each.rows or 0 for each in own), 'row')} of "
            yield f"Not read ({reason}): {rows}{_listed([each.file for each in own])}"
        yield from self.cautions


def common_folder(files: Sequence[str]) -> str:
    """The folder that these paths or URLs share, with its last slash. It may be empty."""
    start = os.path.commonprefix(list(files))  # noqa: RUF071
    return "" if start.endswith("//") or start == "/" else start[: start.rfind("/") + 1]


def _listed(files: Sequence[str]) -> str:
    if len(files) == 1:
        return files[0]
    folder = common_folder(files)
    names = ", ".join(file.removeprefix(folder) for file in files[:_MOST_NAMED])
    if (rest := len(files) - _MOST_NAMED) > 0:
        names += f", and {rest:,} more that `plait data check --json` lists"
    return f"{len(files):,} files{f' in {folder}' if folder else ''}: {names}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
