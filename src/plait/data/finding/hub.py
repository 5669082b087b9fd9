"""A data set on the Hugging Face hub as a folder in its cache."""

from pathlib import Path

from plait.core.errors import cause_of
from plait.data.finding.descriptions import card_patterns
from plait.data.finding.patterns import expand_braces
from plait.data.finding.splits import Wanted

SCHEME = "hf://datasets/"
_SELF_CONTAINED = (".parquet", ".arrow", ".tar", ".tgz", ".tar.gz", "-*")


def download(name: str, wanted: Wanted) -> Path:
    """Takes owner/name, or hf://datasets/owner/name@revision/pattern. No code of the data set's is run."""
    owner, _, rest = name.removeprefix(SCHEME).partition("/")
    repository, _, inside = rest.partition("/")
    repository, _, revision = repository.partition("@")

    def fetch(patterns: list[str] | None) -> Path:
        from huggingface_hub import snapshot_download

        try:
            return Path(
                snapshot_download(
                    f"{owner}/{repository}",
                    repo_type="dataset",
                    revision=revision or None,
                    allow_patterns=patterns,
                )
            )
        except Exception as error:  # The hub's client raises its own types, and its HTTP library's.
            raise wanted.mistake(
                f"{name} is no file or folder here, and cannot be fetched from the hub ({cause_of(error)}). "
                "Check the name, and for a private or gated data set run `hf auth login`."
            ) from None

    if inside:
        patterns = expand_braces(inside, wanted.key)
    else:
        patterns, _ = card_patterns(fetch(["README.md"]), wanted, name)
    # Other files name their media by path, and those may lie anywhere in the repository.
    is_enough = patterns and all(pattern.endswith(_SELF_CONTAINED) for pattern in patterns)
    return fetch([*patterns, "README.md"] if is_enough else None) / inside
