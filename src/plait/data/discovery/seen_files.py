"""The files that a search comes across, each with the reason to give if it is not read."""

import os.path
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from plait.data.discovery.split_names import is_held_out
from plait.data.media.opening import kind_by_name

OTHER_SPLIT = "in another split, by name"
_PROSE = re.compile(
    r"(readme|licen[cs]e|copying|notice|requirements|changelog|citation)(\.(md|txt|rst|cff))?"
)


@dataclass
class SeenFiles:
    """Whatever discovery sees and does not read is reported, so no rule can leave a file out in silence."""

    reasons: dict[str, str] = field(default_factory=dict)
    """Why each file is not read, by path or URL."""
    media: dict[Path, list[str]] = field(default_factory=dict)
    """The media files that lie beside tables, by folder."""

    def see(self, folder: Path | str, names: Iterable[str], reason: str) -> None:
        """Records files with a default reason. Media are left out, since rows name them."""
        for name in names:
            if not (kind_by_name(name) or is_prose(name)):
                self.reasons.setdefault(f"{folder}/{name}", OTHER_SPLIT if is_held_out(name) else reason)

    def leave(self, folder: Path | str, names: Iterable[str], reason: str) -> None:
        """Gives a more exact reason than the files were seen with."""
        self.reasons |= {f"{folder}/{name}": reason for name in names}


def is_prose(name: str) -> bool:
    """Whether it is a README, a licence or the like."""
    return bool(_PROSE.fullmatch(name.rpartition("/")[2].lower()))


def identity(name: str) -> str:
    """A file's canonical path, which is the same through links and `..`."""
    with suppress(ValueError):
        return name if "://" in name else os.path.realpath(name)
    return name


def identities(folder: Path | str, names: Iterable[str]) -> list[str]:
    """Links to media are followed only once for each folder, since there may be a million of them."""
    real, found = cache(identity), []
    for name in names:
        above, _, base = (path := f"{folder}/{name}").rpartition("/")
        found.append(f"{real(above)}/{base}" if kind_by_name(base) else identity(path))
    return found
