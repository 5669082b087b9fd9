"""Tables, shards and plain text, as people really save them."""

import io
import random
import tarfile

import pytest

from plait.core.errors import PlaitError, RowError
from plait.data import cache
from plait.data.files import arrow_rows, csv_rows, json_rows
from plait.data.files.raw import open_bytes
from tests.data.reading import contents, outcomes
from tests.data.saving import as_jsonl, as_parquet, as_tar, gzipped, picture, save
from tests.support.data.opening import open_path

TABLE = 'question,answer\nQ,"A, né"\n007,"two\nlines"\n'
MEANT = ["user: Q | assistant: A, né", "user: 007 | assistant: two\nlines"]
TABLES = {
    "Windows": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": TABLE.replace("\n", "\r"),
    "Excel's Unicode text": TABLE.replace(',"', '\t"').replace("n,a", "n\ta").encode("utf-16"),
    "semicolons with a hint": 'sep=;\nquestion;answer\nQ;A, né\n007;"two\nlines"',
    "a title": f"Exported in May\n\n{TABLE}",
    "a title with a comma": f"Exported in May, by Ann\n\n{TABLE}",
    "a row of groups": 'Asked,,Said,\nid,question,answer,by\n1,Q,"A, né",ann\n2,007,"two\nlines",bo\n',
    "a delimiter after every row": 'question,answer\nQ,"A, né",\n007,"two\nlines",\n',
    "empty rows": TABLE.replace("\n007", "\n,\n\n007") + ",\n",
    "capitals and spaces": TABLE.replace("question,answer", "Question , ANSWER").replace(',"', ', "'),
    "empty columns": 'question,answer,,\nQ,"A, né",,\n007,"two\nlines",,\n',
    "pandas' index": ',question,answer\n0,Q,"A, né"\n1,007,"two\nlines"\n',
    "gzipped": gzipped(TABLE),
}


@pytest.mark.parametrize("name", ["rows.csv", "ROWS.TXT"])
@pytest.mark.parametrize("style", TABLES)
def test_every_way_of_saving_a_table_gives_the_same_rows(tmp_path, style, name):
    assert outcomes(open_path(save(tmp_path, {name: TABLES[style]}))) == MEANT


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"Q,A, and more", "3 cells and the header 2; put quotes"),
        (b"Q,A,", "3 cells and the header 2"),
        (b"Q", "1 cells"),
        (b"question,answer", "repeats the header"),
        (b"Q,n\xe9", "save the file as UTF-8"),
    ],
)
def test_a_bad_line_of_a_table_costs_only_its_row(tmp_path, line, reason):
    *good, bad = outcomes(open_path(save(tmp_path, {"rows.csv": TABLE.encode() + line})))
    assert good == MEANT
    assert reason in bad


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f'{TABLE}Q,"A\nQ,A\n', "not valid CSV in the row at line 5"),
        ("a.csv", f'{TABLE}"Q" or,A\n', "line 5: a quote is stray"),
        ("a.csv", 'image,caption\na.png,"Open, then\nb.png,nail of 5"\n', "line 2: a quote joins whole rows"),
        ("a.csv", 'question;answer\nQ;"Open\nQ;middle\nQ;nail of 5"\n', "line 2: a quote joins whole rows"),
        ("a.csv", "text,Text\nA,B\n", "two columns named 'text'"),
        ("a.csv", "question,answer\n", "is empty"),
        ("a.csv", "a.png,A goat\nb.png,A kite\n", "has no header"),
        ("a.txt", "a.png#0\tA goat\nb.png#0\tA kite\n", "has no header"),
        ("a.tar", as_tar({"0.txt": "A" * 2000})[:1500], "truncated or damaged tar"),
        ("a.jsonl.gz", gzipped(as_jsonl([{"text": "A"}] * 99))[:-20], "gzip stream is truncated"),
        ("a.parquet", as_parquet([{"text": "A"}])[:-9], "truncated or damaged parquet"),
        ("a.png", picture(), "is one image file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_whole(tmp_path, name, content, message):
    with pytest.raises(PlaitError, match=message):
        open_path(save(tmp_path, {name: content}))


@pytest.mark.parametrize(
    "answer", ["Dear Ann\nyes, do\nbye, Bo", "f(\na,b)", "x,y\n1,2\n3,4", "one\r\ntwo\rthree"]
)
def test_the_lines_of_a_quoted_cell_stay_as_they_are(tmp_path, answer):
    path = save(tmp_path, {"a.csv": f'question,answer\nQ,"{answer}"\n'})
    assert outcomes(open_path(path)) == [f"user: Q | assistant: {answer}"]


def test_a_comma_that_spills_into_an_empty_last_column_rejects_its_row(tmp_path):
    path = save(tmp_path, {"a.csv": "question,answer,notes\nQ,A dog, brown,\nQ,A,\n"})
    spilled, whole = outcomes(open_path(path))
    assert ("4 cells and the header 3" in spilled, whole) == (True, "user: Q | assistant: A")


def test_a_table_is_the_same_wherever_its_chunks_end(tmp_path, monkeypatch):
    path = save(tmp_path, {"a.csv": TABLE.replace("A, né", 'A ""x""').replace("\n", "\r\n")})
    for size in range(18, 50):
        monkeypatch.setattr(csv_rows, "CHUNK_BYTES", size)
        assert outcomes(open_path(path)) == ['user: Q | assistant: A "x"', MEANT[1]]


def test_a_quote_in_unquoted_text_is_text(tmp_path):
    path = save(tmp_path, {"a.tsv": 'question\tanswer\n"Q" or\t5" nail\n'})
    assert outcomes(open_path(path)) == ['user: "Q" or | assistant: 5" nail']


def test_quotes_in_two_rows_of_unquoted_text_do_not_join_them(tmp_path):
    path = save(tmp_path, {"a.tsv": 'question\tanswer\nQ\t"Come\nQ\there"\n'})
    assert outcomes(open_path(path)) == ['user: Q | assistant: "Come', 'user: Q | assistant: here"']


@pytest.mark.parametrize(("header", "answer"), [("question,answer", "  pass"), ("question, answer", "pass")])
def test_spaces_that_open_a_cell_are_text_unless_the_header_has_them_too(tmp_path, header, answer):
    path = save(tmp_path, {"a.csv": f'{header}\nQ,  pass\nQ, "A"\n'})
    assert outcomes(open_path(path)) == [f"user: Q | assistant: {each}" for each in (answer, "A")]


@pytest.mark.parametrize(
    ("file_format", "expected"),
    [("auto", ["a", "b, c", "d"]), ("paragraphs", ["a\nb, c", "d"]), ("files", ["a\nb, c\n\nd"])],
)
def test_plain_text_is_cut_as_its_format_says(tmp_path, file_format, expected):
    dataset = open_path(save(tmp_path, {"book.txt": "a\r\nb, c\r\n\r\nd\r\n"}), format=file_format)
    assert outcomes(dataset) == [f"document: {text}" for text in expected]


@pytest.mark.parametrize("style", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_key_ends_at_the_first_dot_of_the_base_name(tmp_path, style):
    files = {
        "./v1.0/7.left.png": picture(0),
        "./v1.0/._7.left.png": b"\0\5\26\7",
        "./v1.0/8.JPEG": picture(2, file_format="JPEG"),
        "./v1.0/7.right.png": picture(1),
        "./v1.0/7.txt": "né\r\n".encode("utf-8-sig"),
        "./v1.0/8.json": {"caption": "B"},
    }
    dataset = open_path(save(tmp_path, {"0.tar": as_tar(files, format=style)}))
    assert outcomes(dataset) == ["user: [image][image] | assistant: né", "user: [image] | assistant: B"]
    assert contents(dataset.conversation(0).images) == [picture(0), picture(1)]
    assert [file.name for file in tmp_path.iterdir()] == ["0.tar"]


def test_joined_archives_are_both_read(tmp_path):
    path = save(tmp_path, {"0.tar": as_tar({"0.txt": "A"}) + as_tar({"0.txt": "B"})})
    assert outcomes(open_path(path)) == ["document: A", "document: B"]


@pytest.mark.parametrize("group", [1, 7, 100])
def test_parquet_is_read_in_any_order_whatever_its_groups(tmp_path, monkeypatch, group):
    monkeypatch.setattr(arrow_rows, "BLOCK_BYTES", 1000)
    rows = [{"text": f"{at:0100}"} for at in range(100)]
    dataset = open_path(save(tmp_path, {"a.parquet": as_parquet(rows, row_group_size=group)}))
    assert [row for block in dataset.sources[0].blocks.runs for row in block] == list(range(100))
    assert len(dataset.sources[0].blocks.runs) > 9
    order = random.Random(0).sample(range(100), 100)
    assert [int(dataset.conversation(at).turns[0].content[0]) for at in order] == order


def test_a_gzipped_file_is_read_at_any_offset(tmp_path):
    rng = random.Random(0)
    content = rng.randbytes(400_000)
    path = save(tmp_path, {"a.gz": gzipped(content[:150_000]) + gzipped(content[150_000:]) + bytes(99)})
    for start in rng.sample(range(len(content)), 40):
        with open_bytes(path) as file:
            file.seek(start, io.SEEK_SET)
            assert file.read(70_000) == content[start : start + 70_000]


def test_a_packed_file_is_unpacked_once_and_again_when_it_changes_or_is_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    for count, text in enumerate(["山羊\U0001f410" * 9999, "a kite"], start=1):
        dataset = open_path(save(tmp_path, {"a.txt.gz": gzipped(f"{text}\nB".encode("utf-16"))}))
        assert outcomes(dataset) == [f"document: {text}", "document: B"]
        assert len(list(tmp_path.glob("cache/unpacked/[!.]*"))) == count
    cache.evict(tmp_path / "cache/unpacked", 0)
    assert outcomes(dataset) == ["document: a kite", "document: B"]


def test_a_lone_surrogate_in_utf_16_costs_only_its_row(tmp_path):
    dataset = open_path(save(tmp_path, {"a.txt": "A\n\ud83d\nB".encode("utf-16", "surrogatepass")}))
    assert [dataset.conversation(row).turns[0].content for row in (0, 2)] == [("A",), ("B",)]
    with pytest.raises(RowError, match="save the file as UTF-8"):
        dataset.conversation(1)


def test_a_cache_that_cannot_hold_an_unpacked_file_is_named(tmp_path, monkeypatch):
    path = save(tmp_path, {"a.txt.gz": gzipped("A")})
    monkeypatch.setenv("PLAIT_CACHE", str(path))
    with pytest.raises(PlaitError, match=r"a\.txt\.gz cannot be unpacked.*PLAIT_CACHE"):
        open_path(path)


def test_a_large_file_is_scanned_once_for_all_ranks_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "LEAST_BYTES_TO_KEEP_INDEX", 0)
    scans, scan = [], json_rows.scan_rows
    monkeypatch.setattr(json_rows, "scan_rows", lambda file: scans.append(file) or scan(file))
    for count, text in enumerate(["A", "BB"], start=1):
        path = save(tmp_path, {"a.json": [{"text": text}] * 2})
        assert outcomes(open_path(path)) == outcomes(open_path(path)) == [f"document: {text}"] * 2
        assert len(scans) == count
    for kept in (tmp_path / "cache/offsets").iterdir():
        kept.write_bytes(kept.read_bytes()[:-5])
    assert outcomes(open_path(path)) == ["document: BB"] * 2
