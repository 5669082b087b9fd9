"""Objects on S3 and its like, through fsspec. Credentials and endpoints come from the environment."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from plait.core.errors import PlaitError, cause_of
from plait.data.remote.retries import with_retries

T = TypeVar("T")

# Before the first step a wrong address is likelier than an outage. After it, a stop costs far more.
OPENING_PATIENCE_SECONDS, PATIENCE_SECONDS = 20.0, 300.0
# A server that is starting again may deny a shard, or the credentials, until it has loaded them.
_DOUBT_SECONDS = 20.0
_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "plait[s3]"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    "oss": "ossfs",
}
# fsspec lets go of them in a forked worker, whose collector would then close its parent's connections.
_stores: dict[int, Any] = {}


class Absent(PlaitError):
    """There is no such object, or none that these credentials may see."""


class Stamp(NamedTuple):
    """An object's size and ETag, which change when it does."""

    size: int
    tag: str


def is_object(location: object) -> bool:
    return isinstance(location, str) and location.partition("://")[0].lower() in _PACKAGES


def stamp_of(url: str, patience: float) -> Stamp:
    about = ask(url, lambda store: store.info(url), patience)
    if about["type"] != "file":
        raise Absent(f"{url} is a folder, not a file.")
    tags = (about.get(key) for key in ("ETag", "etag", "LastModified", "last_modified", "mtime"))
    return Stamp(about["size"], str(next(filter(None, tags), "")))


def read_range(url: str, start: int, stop: int, patience: float) -> bytes:
    def read(store: Any) -> bytes:
        if len(content := store.cat_file(url, start=start, end=stop)) != stop - start:
            raise OSError("the download broke off")
        return content

    return ask(url, read, patience) if stop > start else b""


def matching(pattern: str) -> list[str]:
    found = ask(pattern, lambda store: store.glob(pattern, detail=True), OPENING_PATIENCE_SECONDS)
    scheme = pattern.partition("://")[0]
    return sorted(f"{scheme}://{name}" for name, about in found.items() if about["type"] == "file")


def ask(url: str, request: Callable[[Any], T], patience: float) -> T:
    """Retries a request for `patience` seconds. A failure is never a row's fault, so it is a `PlaitError`."""
    store, doubt = _store(url), _DOUBT_SECONDS if patience >= PATIENCE_SECONDS else 0.0

    def may_retry(error: Exception, tries: int, seconds: float) -> bool:
        is_denial = isinstance(error, FileNotFoundError | PermissionError)
        return not _is_permanent(error) and seconds < (doubt if is_denial else patience)

    try:
        return with_retries(lambda: request(store), may_retry)
    except FileNotFoundError:
        raise Absent(f"{url} does not exist.") from None
    except PermissionError as error:
        raise Absent(f"{url} cannot be read ({cause_of(error)}). Check the credentials.") from None
    except Exception as error:  # Each store's client raises types of its own.
        raise PlaitError(
            f"{url} cannot be read ({cause_of(error)}). Check it, and the credentials."
            if _is_permanent(error)
            else f"{url} could not be read for {patience:g} s ({cause_of(error)}). "
            "Check that the server is up, and its address, which for S3 is AWS_ENDPOINT_URL."
        ) from None


def _is_permanent(error: Exception) -> bool:
    return isinstance(error, IsADirectoryError | ValueError) or "Credentials" in type(error).__name__


def _store(url: str) -> Any:
    import fsspec

    try:
        store = fsspec.url_to_fs(url)[0]
    except (ImportError, ValueError):
        package = _PACKAGES[url.partition("://")[0].lower()]
        raise PlaitError(f"Reading {url} needs another package. Run `pip install '{package}'`.") from None
    return _stores.setdefault(id(store), store)
