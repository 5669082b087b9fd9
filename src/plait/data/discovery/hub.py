"""A data set on the Hugging Face hub as a folder in its cache."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from plait.core.errors import cause_of
from plait.data.discovery.folders import files_in, is_metadata
from plait.data.discovery.splits import Selection

SCHEME = "hf://datasets/"
# The hub's own branches have slashes in their names. Any other slash in a revision is written %2F.
_NAME = re.compile(r"([^/]*/?[^/@]*)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]*))?/?(.*)", re.DOTALL)
_PATIENCE_SECONDS = 20
_SELF_CONTAINED = (".parquet", ".arrow", ".tar", ".tgz", ".tar.gz")


@dataclass(frozen=True)
class Repository:
    name: str
    """The name in the recipe: owner/name, or hf://datasets/owner/name@revision/pattern."""
    id: str
    revision: str | None
    inside: str

    @classmethod
    def named(cls, name: str) -> Self:
        match = _NAME.fullmatch(name.removeprefix(SCHEME))
        assert match
        revision = "refs/convert/parquet" if match[2] == "~parquet" else unquote(match[2] or "")
        return cls(name, match[1], revision or None, match[3])

    def fetch(self, patterns: Sequence[str] | None, wanted: Selection) -> Path:
        """Downloads the files that match, or else all, and returns the folder. It runs none of their code."""
        from huggingface_hub import snapshot_download

        # The client has no `**`, and its `*` crosses folders.
        allowed = [pattern.replace("**/", "*") for pattern in patterns] if patterns else None
        # It would warn of each repository that has no card.
        logging.getLogger(snapshot_download.__module__).addFilter(_is_worth_telling)
        try:
            return Path(
                snapshot_download(
                    self.id, repo_type="dataset", revision=self.revision, allow_patterns=allowed
                )
            )
        except Exception as error:  # The hub's client raises its own types, and its HTTP library's.
            raise wanted.error(
                f"{self.name} is no file or folder here, and cannot be fetched from the hub "
                f"({cause_of(error)}). Check the name, and for a private or gated data set run "
                "`hf auth login`."
            ) from None

    def files(self, snapshot: Path) -> list[str]:
        """All the repository's files, fetched or not. If the hub does not answer, those in the cache."""
        from huggingface_hub import HfApi

        try:
            about = HfApi().dataset_info(self.id, revision=self.revision or "main", timeout=_PATIENCE_SECONDS)
            return [file.rfilename for file in about.siblings or ()]
        except Exception:  # As above.
            return files_in(snapshot)


def _is_worth_telling(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("No files matched")


def is_self_contained(file: Path) -> bool:
    """Other files name their media by path, and those may lie anywhere in the repository."""
    return file.name.endswith(_SELF_CONTAINED) and not is_metadata(file.name)
