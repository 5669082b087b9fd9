"""Files by URL. Every failure is an `OSError` whose text is the cause."""

import io
import math
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, BinaryIO, TypeVar
from urllib.parse import unquote, urlsplit

from plait.core.errors import PlaitError
from plait.data import limits, storage
from plait.data.cache import cache_path, lock_on, writing

if TYPE_CHECKING:
    from requests import Response, Session

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
MEDIA_CACHE_BYTES = 4096 * limits.MIB
_MEDIA_CACHE_SECONDS = 24 * 3600
_SWEEP_EVERY = 256
_WORTH_RETRYING = (408, 425, 429, 500, 502, 503, 504)


def fetch_media(url: str) -> BinaryIO:
    """Kept on disk, since one process reads a file's header and another, later, its pixels."""
    kept = cache_path("media", url)
    with suppress(OSError):
        if time.time() - kept.stat().st_mtime < _MEDIA_CACHE_SECONDS:
            return kept.open("rb")

    def receive(response: "Response") -> BinaryIO:
        body = io.BytesIO()
        _copy(response, body, limits.MEDIA_BYTES, limits.MEDIA_DOWNLOAD_SECONDS)
        body.seek(0)
        return body

    body = _read_object(url) if storage.is_object(url) else _get(url, receive)
    with suppress(OSError):
        # Names are hashes, so this spreads the sweeps over the processes with no counter to share.
        if int(kept.name, 16) % _SWEEP_EVERY == 0 or body.seek(0, io.SEEK_END) > 16 * limits.MIB:
            _sweep(kept.parent)
    body.seek(0)
    with suppress(OSError), writing(kept) as file:
        shutil.copyfileobj(body, file)
    body.seek(0)
    return body


def fetch_data(url: str) -> Path:
    """A copy under the file's own name, fetched again unless the server says that it has not changed."""
    folder = cache_path("downloads", url)
    copy = folder / "file" / (PurePosixPath(unquote(urlsplit(url).path)).name.strip(".") or "data")
    stamp = folder / "version"

    def receive(response: "Response") -> Path:
        tag, date, size = (response.headers.get(name) for name in ("ETag", "Last-Modified", "Content-Length"))
        version = ascii((tag, date, size))
        if not ((tag or date) and copy.exists() and stamp.exists() and stamp.read_text() == version):
            with writing(copy) as file:
                _copy(response, file, limits.DATA_DOWNLOAD_BYTES, math.inf)
            stamp.write_text(version)
        return copy

    with lock_on(folder):
        return _get(url, receive)


def _read_object(url: str) -> BinaryIO:
    try:
        if (size := storage.stamp_of(url, limits.MEDIA_DOWNLOAD_SECONDS).size) > limits.MEDIA_BYTES:
            raise _too_large(limits.MEDIA_BYTES)
        return io.BytesIO(storage.read_range(url, 0, size, limits.MEDIA_DOWNLOAD_SECONDS))
    except PlaitError as error:
        raise OSError(str(error).replace(url, "it").rstrip(".")) from None


def _too_large(most_bytes: int) -> OSError:
    return OSError(f"it is larger than the limit of {limits.in_words(most_bytes)} for a download")


def _get(url: str, receive: Callable[["Response"], T]) -> T:
    import requests
    import urllib3

    if not url.lower().startswith(("http://", "https://")):
        raise OSError(
            "only http, https and object storage URLs are fetched; copy the files to a folder, or mount it"
        )
    for attempt in range(limits.DOWNLOAD_TRIES):
        time.sleep(attempt * FIRST_PAUSE_SECONDS)
        try:
            with _session(os.getpid()).get(url, stream=True, timeout=limits.SILENT_SECONDS) as response:
                if response.status_code == 200:
                    return receive(response)
                problem = f"the server answered {response.status_code}"
                if response.status_code not in _WORTH_RETRYING:
                    raise OSError(problem)
        except (requests.Timeout, urllib3.exceptions.ReadTimeoutError):
            problem = f"the server sent nothing for {limits.SILENT_SECONDS:g} s"
        except requests.exceptions.SSLError:
            raise OSError("the server's certificate or TLS settings are not trusted") from None
        except requests.TooManyRedirects:
            raise OSError("the server redirects without end") from None
        except ValueError:
            raise OSError("the URL is malformed") from None
        except requests.RequestException:
            problem = "the server cannot be reached"
        except urllib3.exceptions.HTTPError:
            problem = "the download broke off"
    raise OSError(f"{problem}, in each of {limits.DOWNLOAD_TRIES} tries")


@cache
def _session(process: int) -> "Session":
    """One for each process, since a forked worker must not share its parent's connections."""
    import requests

    session = requests.Session()
    session.headers["User-Agent"] = "plait"
    return session


def _copy(response: "Response", file: BinaryIO, most_bytes: int, most_seconds: float) -> None:
    too_large = _too_large(most_bytes)
    if (promised := response.headers.get("Content-Length", "")).isdecimal() and int(promised) > most_bytes:
        raise too_large
    deadline = time.monotonic() + most_seconds
    # Unlike `read`, this returns what has come, so a trickle cannot outlast the deadline.
    while chunk := response.raw.read1(limits.MIB, decode_content=True):
        if file.tell() + len(chunk) > most_bytes:
            raise too_large
        if time.monotonic() > deadline:
            raise OSError(f"the download took longer than the limit of {most_seconds:g} s")
        file.write(chunk)


def _sweep(folder: Path) -> None:
    """Drops the oldest files until the rest fit the budget."""
    files = []
    for entry in folder.iterdir():
        with suppress(FileNotFoundError):
            status = entry.stat()
            files.append((status.st_mtime, status.st_size, entry))
    held = 0
    for _, size, entry in sorted(files, reverse=True):
        held += size
        if held > MEDIA_CACHE_BYTES:
            entry.unlink(missing_ok=True)
