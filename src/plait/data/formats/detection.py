"""Detects each row's data set format by its own keys, so that its place in the file does not matter."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice, product

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.data.fields.cells import with_cells_parsed
from plait.data.fields.references import FILES, has_media, media_of
from plait.data.fields.segments import SPAN_KEYS
from plait.data.fields.unsupported import refuse_row_features
from plait.data.fields.unused_media import refuse_unused_media
from plait.data.files.rows import Row, as_list, first_filled, first_key, name_keys, with_plain_keys
from plait.data.formats import alpaca, chat
from plait.data.formats.column_names import caption_column, given_columns, lacks_its_media, media_columns
from plait.data.formats.columns import Columns, look_up, renamed, without
from plait.data.formats.context import Context
from plait.data.formats.registry import BY_NAME, FORMATS, DatasetFormat, format_of
from plait.data.formats.survey import RowSurvey, Unclear
from plait.data.media.opening import kind_by_name
from plait.recipe import SourceSettings

_FIRST_CELL = re.compile(r"([^\s,;|#]{1,400})(#\d+)?[\t,;|]")
_TEXT, _CAPTIONS = BY_NAME["text"], BY_NAME["captions"]
_KNOW_THEIR_MEDIA = (BY_NAME["obelics"], BY_NAME["mmc4"], BY_NAME["nemo"])
_RECORDINGS = {"audio": ("audios", "audio", "audio_filepath", FILES), "video": ("videos", "video", FILES)}
_PAGE_KEYS = ("url", "meta.url", "metadata.url")
_MOST_UNCLEAR_ROWS = 10_000
_TEXT_RANK = 9
_SUPPORTED = (
    f"plait reads rows with {'; '.join(each.keys for each in FORMATS)}. "
    "Name the columns in data.columns, as in {prompt: my_question, response: my_answer, images: my_image}"
)


@dataclass(frozen=True)
class Match:
    """A row under the names that its format reads."""

    row: Row
    format: DatasetFormat
    rank: int = 0
    """Above 0 for a caption or a document, which a row that has lost a key may pass for. Lower is surer."""


@dataclass(frozen=True)
class Reading:
    columns: Columns
    source: SourceSettings
    survey: RowSurvey
    home: Context
    """The context for the survey's rows, since the media root is found only later."""
    cells_are_text: bool
    """True for a CSV file. Elsewhere a question that is a string is text, whatever it looks like."""
    _answers: dict[object, bool] = field(default_factory=dict)

    def read(self, row: Row, context: Context) -> Conversation:
        match = self.match(row := self._without_page_address(with_plain_keys(row)), context)
        conversation = match.format.read(match.row, context)
        for fields in (match.row, self.columns.displaced(row)):
            refuse_unused_media(fields, conversation, context.media_root)
        return conversation

    def match(self, row: Row, context: Context) -> Match:
        """Finds the row's format, given the file's other rows. Raises `RowError`."""
        try:
            match = self.own_match(row, context)
        except Unclear as error:
            raise RowError(f"the row {error}") from None
        if match.format is _TEXT and match.rank and lacks_its_media(match.row):
            raise RowError("the row has no image or clip; if its text is a document, set data.format=text")
        if match.rank and self._is_outranked(match):
            lost = "image or clip" if match.format is _TEXT else "turns, question or caption"
            raise RowError(f"the row has no {lost} like most of the file, only the keys {name_keys(row)}")
        return self._with_segments(match)

    def own_match(self, row: Row, context: Context) -> Match:
        """What the row's keys alone show. Raises `Unclear`."""
        row, named = self.columns.apply(row), set(self.columns.taken)
        # LLaMA-Factory describes plain text as a prompt with no response.
        if not self.source.columns and "prompt" in named and not first_key(row, alpaca.ANSWERS):
            row, named = renamed(row, {"text": ["prompt"]}), {"text"}
        forced = BY_NAME.get({"paragraphs": "text", "files": "text"}.get(form := self.source.format, form))
        found = forced or _format(row, named)
        may_have_more = found not in _KNOW_THEIR_MEDIA and forced is not _TEXT
        if may_have_more and (more := media_columns(row, context.media_root, _kinds_in_turns(row, context))):
            row = renamed(row, more)
            found = forced or _format(row, named)
        rank = _TEXT_RANK if found is _TEXT else int(found is _CAPTIONS)
        if found is _CAPTIONS and "text" not in named:
            if caption := caption_column(row):
                rank, row = caption[0], renamed(row, {"text": [caption[1]]})
            else:
                found = forced
        if found is None:
            raise Unclear(_why_unknown(row))
        is_guess = rank and not (forced or self.source.columns)
        if is_guess and "question_id" in row and not first_key(row, alpaca.QUESTIONS):
            raise Unclear(
                "holds only the questions or only the answers of a test, keyed by 'question_id'. "
                "Put each question in one row with its answer, "
                f"or set data.format={found.name} to learn 'text' itself"
            )
        return Match(with_cells_parsed(row) if self.cells_are_text else row, found, 0 if forced else rank)

    @cached_property
    def usual_format(self) -> DatasetFormat | None:
        formats = Counter(match.format for match in map(self._surveyed, self.survey.sample()) if match)
        return max(formats, key=formats.__getitem__, default=None)

    def _without_page_address(self, row: Row) -> Row:
        """A document's `url` may end like an image's, as a wiki's pages do. The other rows tell which."""
        for key in _PAGE_KEYS if "text" in row else ():
            if not kind_by_name(_address(row, key)) or key in chain(*self.columns.taken.values()):
                continue
            if self._once(key, partial(self.survey.mostly, partial(self._is_page, key))):
                row = without(row, key.split("."))
        return row

    def _once(self, question: object, ask: Callable[[], bool]) -> bool:
        if question not in self._answers:
            self._answers[question] = ask()
        return self._answers[question]

    def _is_page(self, key: str, row: Row) -> bool:
        if not (address := _address(row, key)) or kind_by_name(address):
            return False
        return bool((match := self._surveyed(row)) and match.format is _TEXT)

    def _surveyed(self, row: Row) -> Match | None:
        with suppress(Unclear, RowError):
            return self.own_match(row, self.home)
        return None

    def _is_outranked(self, match: Match) -> bool:
        """Whether most rows are of a surer kind. Text with a place for its media has lost nothing."""
        if match.format is _TEXT and has_media(match.row):
            return False

        def is_surer(row: Row) -> bool | None:
            return other.rank < match.rank if (other := self._surveyed(row)) else None

        return self._once(match.rank, partial(self.survey.mostly, is_surer))

    def _with_segments(self, match: Match) -> Match:
        """`start` and `end` may tell where a clip was cut from. Rows that share a file show otherwise."""
        for (start, end), kind in product(SPAN_KEYS, _RECORDINGS):
            has_span = start in match.row and _recordings(match.row, kind, start, end)
            if has_span and self._once((kind, start), partial(self._shares_recordings, kind, start, end)):
                row = renamed(match.row, {f"{kind}_start": [start], f"{kind}_end": [end]})
                spans = {key: match.row[key] for key in (start, end)}
                match = Match({**row, **spans}, match.format, match.rank)
        return match

    def _shares_recordings(self, kind: str, start: str, end: str) -> bool:
        starts: dict[str, str] = {}
        for match in filter(None, map(self._surveyed, self.survey.search())):
            for file in _recordings(match.row, kind, start, end):
                if starts.setdefault(file, str(match.row[start])) != str(match.row[start]):
                    return True
        return False


def detect(
    survey: RowSurvey, source: SourceSettings, described: Mapping[str, str], home: Context, *, is_csv: bool
) -> Reading:
    """`described` are the columns that a dataset_info.json gives. Raises `Unclear` if no row has a format."""
    columns = given_columns(source.columns or described, survey, strict=bool(source.columns))
    reading = Reading(columns, source, survey, home, cells_are_text=is_csv)
    doubts = []
    for row in islice(survey.search(), _MOST_UNCLEAR_ROWS):
        try:
            with suppress(RowError):
                reading.own_match(row, home)
            break
        except Unclear as error:
            doubts.append(str(error))
    else:
        raise Unclear(doubts[0])
    is_guess = source.format == "auto" and not source.columns
    if is_guess and reading.usual_format is _TEXT and survey.mostly(_opens_with_file):
        raise Unclear(
            "seems to list media files with their text, but has no header. Add a first line such as "
            "file_name,text with the file's own separator, or set data.format=text to learn the lines"
        )
    return reading


def _address(row: Row, key: str) -> str:
    value = look_up(row, key) if key.partition(".")[0] in row else None
    return value if isinstance(value, str) and value.startswith(("http://", "https://")) else ""


def _opens_with_file(row: Row) -> bool:
    cell = _FIRST_CELL.match(str(row.get("text")))
    return bool(cell and kind_by_name(cell[1]))


def _format(row: Row, named: set[str]) -> DatasetFormat | None:
    """Columns that the user named outrank any others that the row has."""
    if "messages" not in named and not BY_NAME["nemo"].matches(row):
        if "response" in named:
            return BY_NAME["alpaca"]
        if "text" in named:
            return _CAPTIONS if has_media(row) and not _TEXT.matches(row) else _TEXT
    return format_of(row)


def _kinds_in_turns(row: Row, context: Context) -> Iterator[str]:
    """The kinds of media in a row's turns. It is lazy, since few rows raise the question."""
    if chat.matches(row):
        with suppress(RowError):
            found = chat.read({key: row[key] for key in chat.TURN_LISTS if key in row}, context)
            yield from (kind for kind, held in media_of(found).items() if held)


def _recordings(row: Row, kind: str, start: str, end: str) -> list[str]:
    """The files of this kind that the row gives a span for, unless it has a plainer one."""
    if start not in row or end not in row or first_key(row, ("offset", f"{kind}_start", f"{kind}_end")):
        return []
    return [file for file in as_list(first_filled(row, _RECORDINGS[kind])) if isinstance(file, str)]


def _why_unknown(row: Row) -> str:
    try:
        refuse_row_features(row)
    except RowError as error:
        return f"cannot be trained on: {error}"
    keys = name_keys("file_name" if key == FILES else key for key in row)
    if not has_media(row):
        return f"is in an unknown format, with the keys {keys}. {_SUPPORTED}"
    texts = [key for key, value in row.items() if isinstance(value, str) and not has_media({key: value})]
    texts = [key for key in texts if key not in alpaca.QUESTIONS and any(map(str.isalpha, row[key]))]
    likeliest = max(texts, key=lambda key: (row[key].count(" "), len(row[key])), default=None)
    advice = f"If {likeliest!r} is the caption, set data.columns.text={likeliest}" if texts else _SUPPORTED
    return f"has media but no caption or answer, only the keys {keys}. {advice}"
