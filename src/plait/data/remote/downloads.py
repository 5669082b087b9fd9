"""Files by URL. Every failure is an `OSError` whose text is the cause."""

import io
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, BinaryIO, TypeVar
from urllib.parse import unquote, urlsplit

from plait.core.errors import PlaitError
from plait.data import limits
from plait.data.cache import cache_path, lock_on, sweep, writing
from plait.data.remote import storage
from plait.data.remote.retries import with_retries

if TYPE_CHECKING:
    from requests import Response, Session

T = TypeVar("T")

MEDIA_CACHE_BYTES = 4096 * limits.MIB
_MEDIA_CACHE_SECONDS = 24 * 3600
_WORTH_RETRYING = (408, 425, 429, 500, 502, 503, 504)


class _Transient(OSError):
    """A failure that a retry may not repeat."""


def fetch_media(url: str, *, fresh: bool = False) -> BinaryIO:
    """Downloads a media file to the cache, since one process reads its header and another its pixels.

    With `fresh`, the server is asked even where there is a copy.
    """
    kept = cache_path("media", url)
    with suppress(OSError):
        if not fresh and time.time() - kept.stat().st_mtime < _MEDIA_CACHE_SECONDS:
            return kept.open("rb")

    def receive(response: "Response") -> bytes:
        _copy(response, body := io.BytesIO(), limits.MEDIA_BYTES, limits.MEDIA_DOWNLOAD_SECONDS)
        return body.getvalue()

    content = _read_object(url) if storage.is_object(url) else _get(url, receive)
    with suppress(OSError), writing(kept) as file:
        sweep(kept, len(content), MEDIA_CACHE_BYTES)
        file.write(content)
    return io.BytesIO(content)


def fetch_data(url: str) -> Path:
    """Downloads a data file under its own name, again unless the server says that it has not changed."""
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


def _read_object(url: str) -> bytes:
    try:
        if (size := storage.stamp_of(url, limits.MEDIA_DOWNLOAD_SECONDS).size) > limits.MEDIA_BYTES:
            raise _too_large(limits.MEDIA_BYTES)
        return storage.read_range(url, 0, size, limits.MEDIA_DOWNLOAD_SECONDS)
    except PlaitError as error:
        raise OSError(str(error).replace(url, "it").rstrip(".")) from None


def _too_large(most_bytes: int) -> OSError:
    return OSError(f"it is larger than the limit of {limits.in_words(most_bytes)} for a download")


def _get(url: str, receive: Callable[["Response"], T]) -> T:
    if not url.lower().startswith(("http://", "https://")):
        raise OSError(
            "only http, https and object storage URLs are fetched; copy the files to a folder, or mount it"
        )
    try:
        return with_retries(
            lambda: _get_once(url, receive),
            lambda error, tries, _: isinstance(error, _Transient) and tries < limits.DOWNLOAD_TRIES,
        )
    except _Transient as error:
        raise OSError(f"{error}, in each of {limits.DOWNLOAD_TRIES} tries") from None


def _get_once(url: str, receive: Callable[["Response"], T]) -> T:
    import requests
    import urllib3

    try:
        with _session(os.getpid()).get(url, stream=True, timeout=limits.SILENT_SECONDS) as response:
            if (status := response.status_code) != 200:
                raise (_Transient if status in _WORTH_RETRYING else OSError)(f"the server answered {status}")
            return receive(response)
    except (requests.Timeout, urllib3.exceptions.ReadTimeoutError):
        raise _Transient(f"the server sent nothing for {limits.SILENT_SECONDS:g} s") from None
    except requests.exceptions.SSLError:
        raise OSError("the server's certificate or TLS settings are not trusted") from None
    except requests.TooManyRedirects:
        raise OSError("the server redirects without end") from None
    except ValueError:
        raise OSError("the URL is malformed") from None
    except requests.RequestException:
        raise _Transient("the server cannot be reached") from None
    except urllib3.exceptions.HTTPError:
        raise _Transient("the download broke off") from None


@cache
def _session(process: int) -> "Session":
    """Each process has its own session, since a forked worker must not share its parent's connections."""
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
