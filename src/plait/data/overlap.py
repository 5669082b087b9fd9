"""Recognizes validation rows by their content, so that a copy among the training rows is not trained on."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from plait.core.sample.conversation import Conversation
from plait.core.sample.media_source import Member, Segment, Stored, Url, unsized
from plait.data.fields.references import stored_files
from plait.data.media.opening import open_media

_FileOrDigest = Stored | str


@dataclass(frozen=True)
class _Row:
    place: str
    media: tuple[_FileOrDigest, ...]


@dataclass
class ValidationRows:
    """Text and the sizes of media narrow the search, so a file is read only where a row is likely a copy."""

    _texts: set[bytes] = field(default_factory=set)
    _rows: dict[tuple[bytes, tuple[int, ...]], list[_Row]] = field(default_factory=dict)
    _digests: dict[_FileOrDigest, str] = field(default_factory=dict)

    def add(self, place: str, conversation: Conversation, *, is_passing: bool) -> None:
        """`is_passing` says that the row's file is a copy which may be gone when it is next needed."""
        files, text = stored_files(conversation), _text(conversation)
        media = (
            _digest(file) if isinstance(file, bytes) or (is_passing and isinstance(file, Member)) else file
            for file in files
        )
        self._texts.add(text)
        self._rows.setdefault((text, tuple(map(_size, files))), []).append(_Row(place, tuple(media)))

    def place_of(self, conversation: Conversation) -> str | None:
        """The file and the number of a validation row with the same text and media."""
        if (text := _text(conversation)) not in self._texts:
            return None
        files = stored_files(conversation)
        if not (alike := self._rows.get((text, tuple(map(_size, files))))):
            return None
        digests = list(map(_digest, files))
        return next((row.place for row in alike if list(map(self._known, row.media)) == digests), None)

    def _known(self, file: _FileOrDigest) -> str:
        if isinstance(file, str):
            return file
        if file not in self._digests:
            self._digests[file] = _digest(file)
        return self._digests[file]


def _text(conversation: Conversation) -> bytes:
    said = [(turn.role, turn.reasoning, turn.with_functions_as_text().content) for turn in conversation.turns]
    sources = map(unsized, (*conversation.audios, *conversation.videos))
    spans = [(each.start, each.seconds) for each in sources if isinstance(each, Segment)]
    digest = hashlib.blake2b(repr((spans, conversation.objects)).encode(), digest_size=16)
    for role, reasoning, content in said:
        for piece in (role, reasoning, *content):
            digest.update(piece.encode(errors="surrogatepass") + b"\0" if isinstance(piece, str) else b"\1")
    return digest.digest()


def _size(file: Stored) -> int:
    if not isinstance(file, Path):
        return len(file) if isinstance(file, bytes) else file.size if isinstance(file, Member) else 0
    try:
        return file.stat().st_size
    except (OSError, ValueError):
        return 0


def _digest(file: Stored) -> str:
    """A URL is not fetched for this, and a file that cannot be read is known by its name."""
    if isinstance(file, Url):
        return file.address
    try:
        with open_media(file) as stream:
            return hashlib.file_digest(stream, "sha1").hexdigest()  # type: ignore[call-overload]
    except (OSError, ValueError):
        return repr(file)
