"""Images or clips with no table: each has a text file beside it, or its folder's name as a label."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from plait.core.errors import PlaitError
from plait.data.files.bundles import TEXT_SUFFIXES, bundle_row
from plait.data.files.rows import Row, brief, name_keys
from plait.data.media.opening import kind_by_name


@dataclass(frozen=True, eq=False)
class FolderRows:
    folder: Path
    names: NDArray[np.bytes_]
    """The names are in one array, which takes a quarter of a list's memory and stays shared after a fork."""
    endings: tuple[str, ...]
    """The endings of the text files. Without any, folders are labels."""
    blocks: Sequence[range] = ()

    @classmethod
    def of(cls, folder: Path, names: Sequence[str]) -> Self:
        """Takes every file's path below the folder."""
        media = [name for name in names if kind_by_name(name)]
        stems = {name.rpartition(".")[0] for name in media}
        beside = {name.rpartition(".")[2] for name in names if name.rpartition(".")[0] in stems}
        endings = tuple(sorted(each for each in beside if each.lower() in (*TEXT_SUFFIXES, "json")))
        # LibriSpeech has a file of transcripts in each folder, whose name is no label.
        homes = {name.rpartition("/")[0] for name in media} - {""}
        noted = {name.rpartition("/")[0]: name for name in names if name.lower().endswith(".txt")}
        if not endings and homes and homes <= noted.keys():
            raise PlaitError(
                f"{folder} has text files such as {brief(noted[min(homes)])} that share no media's name. "
                "Add a metadata.jsonl or metadata.csv with 'file_name' and 'text', or remove them to "
                "learn the folders' names as labels."
            )
        if not endings and len({_label(name) for name in media}) < 2:
            raise PlaitError(
                f"{folder} holds media ({name_keys(media[:3])}) but no text to learn. Add a metadata.jsonl "
                "or metadata.csv with 'file_name' and 'text', or a .txt beside each file, or sort the files "
                "into a folder for each label."
            )
        return cls(folder, np.array([os.fsencode(name) for name in media]), endings)

    def __len__(self) -> int:
        return len(self.names)

    def row(self, index: int) -> Row:
        name = os.fsdecode(bytes(self.names[index]))
        files = {name.rpartition(".")[2]: self.folder / name} | self.text_files(index)
        return {**bundle_row(files), **({} if self.endings else {"label": _label(name)})}

    def text_files(self, index: int) -> dict[str, Path]:
        """The text files beside a media file, by their endings."""
        stem = os.fsdecode(bytes(self.names[index])).rpartition(".")[0]
        beside = {ending: self.folder / f"{stem}.{ending}" for ending in self.endings}
        return {ending: file for ending, file in beside.items() if file.is_file()}


def _label(name: str) -> str:
    return name.rpartition("/")[0].rpartition("/")[2]
