"""Media and rows by URL, from a server on loopback that misbehaves."""

import os
import socket

import pytest

from plait.core.errors import PlaitError, RowError
from plait.core.sample.media_source import Url
from plait.data import cache, limits
from plait.data.cache import cache_path
from plait.data.media.images import image_size, load_image
from plait.data.remote import downloads
from tests.data.reading import contents, outcomes
from tests.data.saving import as_jsonl, gzipped, picture, save
from tests.support.data.opening import open_path

PICTURE = picture()


def stall(request):
    request.server.done.wait(5)


def trickle(request):
    request.reply(200, headers={"Content-Length": None})
    while not request.server.done.wait(0.01):
        request.wfile.write(b"x")


def flood(request):
    request.reply(200, headers={"Content-Length": None})
    while not request.server.done.is_set():
        request.wfile.write(b"x" * 4096)


def replying(status, body=b"", **headers):
    return lambda request: request.reply(status, body, {k.replace("_", "-"): v for k, v in headers.items()})


def test_an_image_is_fetched_once_for_its_size_and_its_pixels(server):
    server.files |= {"a": replying(302, Location="/b"), "b": PICTURE}
    source = Url(f"{server.url}/a")
    assert image_size(source) == load_image(source).size == (24, 16)
    assert server.asked == {"a": 1, "b": 1}
    server.files["b"] = b"changed"
    assert downloads.fetch_media(source.address, fresh=True).read() == b"changed"


@pytest.mark.parametrize(
    "failure",
    [replying(503), replying(429), replying(200, PICTURE[:9], Content_Length=len(PICTURE)), lambda _: None],
    ids=["busy", "too many", "cut short", "hung up"],
)
def test_a_passing_failure_is_tried_again(server, failure):
    answers = iter([failure, failure, replying(200, PICTURE)])
    server.files["a"] = lambda request: next(answers)(request)
    assert contents([Url(f"{server.url}/a")]) == [PICTURE]


@pytest.mark.parametrize(
    ("answer", "reason", "tries"),
    [
        (None, "the server answered 404", 1),
        (replying(500), "the server answered 500, in each of 3 tries", 3),
        (stall, "the server sent nothing for 0.1 s", 3),
        (trickle, "longer than the limit of 0.2 s", 1),
        (flood, "larger than the limit of 10,000 bytes", 1),
        (replying(200, Content_Length=10**12), "larger than the limit", 1),
        (replying(200, gzipped(bytes(10**6)), Content_Encoding="gzip"), "larger than the limit", 1),
        (replying(302, Location="/a"), "redirects without end", 31),
        (b"<html>Sign in</html>", "is not an image", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lasting_failure_rejects_the_row(server, monkeypatch, answer, reason, tries):
    monkeypatch.setattr(limits, "MEDIA_BYTES", 10_000)
    if answer in (stall, trickle):
        monkeypatch.setattr(
            limits, *{stall: ("SILENT_SECONDS", 0.1), trickle: ("MEDIA_DOWNLOAD_SECONDS", 0.2)}[answer]
        )
    server.files["a"] = answer
    with pytest.raises(RowError, match=f"{server.url}/a.*{reason}"):
        image_size(Url(f"{server.url}/a"))
    assert server.asked["a"] <= tries


def test_a_server_that_is_not_there_rejects_the_row(server):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(RowError, match="cannot be reached"):
            image_size(Url(f"http://127.0.0.1:{unheard.getsockname()[1]}/a"))


@pytest.mark.parametrize(("url", "reason"), [("ftp://127.0.0.1/a", "only http"), ("http://[", "malformed")])
def test_an_unusable_url_rejects_the_row(server, url, reason):
    with pytest.raises(RowError, match=reason):
        image_size(Url(url))


def test_the_media_cache_is_bounded(server, monkeypatch):
    monkeypatch.setattr(downloads, "MEDIA_CACHE_BYTES", 2 * len(PICTURE))
    monkeypatch.setattr(cache, "_SWEEP_EVERY", 1)
    server.files |= dict.fromkeys("abcdef", PICTURE)
    contents(Url(f"{server.url}/{name}") for name in "abcdef")
    assert len(list(cache_path("media").parent.iterdir())) == 3


def test_eviction_takes_the_oldest_and_leaves_what_is_held_or_not_its_own(tmp_path):
    held, old, folder, new = (tmp_path / (digit * 32) for digit in "0123")
    folder.mkdir()
    for age, entry in enumerate([tmp_path / "photo.png", held, old, folder, new]):
        (entry / "shard.tar" if entry == folder else entry).write_bytes(bytes(10))
        os.utime(entry, (age, age))
    with held.open("rb") as file:
        cache.hold(file)
        cache.evict(tmp_path, 30)
        assert sorted(tmp_path.iterdir()) == [held, folder, new, tmp_path / "photo.png"]
    cache.evict(tmp_path, 0, spared=1)
    assert sorted(tmp_path.iterdir()) == [new, tmp_path / "photo.png"]


def test_a_media_root_may_be_a_url(server, tmp_path):
    server.files["pictures/a b#.png"] = PICTURE
    path = save(tmp_path, {"rows.jsonl": as_jsonl([{"image": "a b#.png", "text": "A"}])})
    assert contents(open_path(path, f"{server.url}/pictures/").conversation(0).images) == [PICTURE]


def test_a_data_file_is_fetched_again_when_it_changes(server):
    for version in "AB":
        server.files["rows.jsonl"] = replying(200, as_jsonl([{"text": version}]), ETag=version)
        assert outcomes(open_path(f"{server.url}/rows.jsonl")) == [f"document: {version}"]
    with pytest.raises(PlaitError, match=r"other\.jsonl cannot be read: the server answered 404"):
        open_path(f"{server.url}/other.jsonl")
