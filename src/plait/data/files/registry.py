"""Detects a file's format from its first bytes and its name, and opens its rows."""

from pathlib import Path

from plait.core.errors import PlaitError
from plait.data.files.archives import is_tar
from plait.data.files.arrow_rows import ARROW_FILE, ARROW_STREAM, PARQUET, ArrowRows, ParquetRows
from plait.data.files.csv_rows import CsvRows, has_header
from plait.data.files.json_rows import JsonRows
from plait.data.files.json_scan import opens_with_object
from plait.data.files.json_tables import scan_table
from plait.data.files.raw import is_gzipped, open_stream
from plait.data.files.rows import Rows
from plait.data.files.tar_rows import TarRows
from plait.data.files.text_file import TextFile
from plait.data.files.text_rows import TextRows
from plait.data.media.opening import kind_by_name

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
PLAIN_SUFFIXES = (".txt", ".text", ".md")

_UNPACK = "Unpack it first"
# What a file is and what to do about it, by its first bytes.
_OTHER_FORMATS = (
    (b"PK\x03\x04", "a zip archive or a spreadsheet", "Unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "a spreadsheet", "Save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (b"\xfd7zXZ\0", "compressed with xz", _UNPACK),
    (tuple(b"BZh%d1AY" % level for level in range(1, 10)), "compressed with bzip2", _UNPACK),
    (b"%PDF-", "a PDF file", "Save its text as .txt"),
    (b"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to fetch its content"),
)


def suffix_of(path: Path) -> str:
    """A file's suffix in lower case, or that of its content if it is gzipped."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_rows(path: Path, file_format: str, source: str) -> Rows:
    """`source` tells apart the files that are read side by side."""
    with open_stream(path) as stream:
        head = stream.read(512)
    if is_tar(head):
        return TarRows.scan(path)
    if head.startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
        if is_gzipped(path):
            raise PlaitError(f"{path} is a gzipped parquet or Arrow file. {_UNPACK}.")
        return ParquetRows.scan(path, source) if head.startswith(PARQUET) else ArrowRows.scan(path)
    for signature, name, remedy in _OTHER_FORMATS:
        if head.startswith(signature):
            raise PlaitError(f"{path} is {name}. {remedy}.")
    if kind := kind_by_name(path.name):
        raise PlaitError(
            f"{path} is one {kind} file, with no text to learn. Give a file of rows that name it."
        )
    file = TextFile.detect(path)
    if "\0" in file.head(512):
        raise PlaitError(f"{path} is neither text nor a parquet, Arrow or tar file. It may be damaged.")
    return _text_rows(file, file_format)


def _text_rows(file: TextFile, file_format: str) -> Rows:
    head, suffix = file.head(), suffix_of(file.path)
    if file_format in ("paragraphs", "files"):
        return TextRows.scan(file, file_format)
    if suffix not in JSON_SUFFIXES and not opens_with_object(head):
        if suffix in CSV_SUFFIXES or (file_format != "text" and has_header(head)):
            return CsvRows.scan(file)
        if suffix in PLAIN_SUFFIXES or file_format == "text":
            return TextRows.scan(file, "lines")
    elif has_header(head):
        return CsvRows.scan(file)
    table = scan_table(file)
    return JsonRows.scan(file) if table is None else table
