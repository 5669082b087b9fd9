"""Keeps the passwords, tokens and signatures in URLs out of everything that plait writes or says."""

import re

REDACTED = "REDACTED"

# A secret may have any name, so these are the parameters known to hold none: they choose a file or its form.
_HARMLESS = re.compile(
    "alt|branch|dl|download|export|file|filename|format|h|height|id|index|name|page|part|path|raw|ref|"
    "revision|shard|size|split|subset|type|v|version|versionid|w|width",
    re.IGNORECASE,
)
# A path keeps one slash of the two, and JSON may escape them. Azure's user name is the container's.
# A password may hold any character, so after `user:` anything but a port runs on to the @.
_USER = re.compile(
    r"(?<=[a-z0-9]{2}:)((?:\\?/){1,2})"
    r"(?:[^\s/\\:@?#\[]*:(?!\d+[\\/?#])[^\s@]*+|(?<!abfs://)(?<!abfss://)(?<!az://))"
    r"[^\s/\\?#]*@",
    re.IGNORECASE,
)
# Elsewhere than in HTTP, a question mark with no parameter after it is a wildcard.
_QUERY = re.compile(r"(https?:\\?/[^\s?#]*[?#]|\?(?=[\w.%-]+[=&]))(\S+)", re.IGNORECASE)
_SESSION = re.compile(r"(?<=;jsessionid=)[\w!-]+(\.\w+)*", re.IGNORECASE)
_PARAMETER = re.compile(r"(?:([\w.%\[\]-]+)=(?=[^&#?=]))?([^&#?]+)")
_PUNCTUATION = ".,:;'\")]"


def redact(text: str) -> str:
    """The text with the user, the password and the query's values of each URL in it replaced."""
    text = _SESSION.sub(REDACTED, _USER.sub(rf"\1{REDACTED}@", text))
    return _QUERY.sub(_redact_query, text)


def is_redacted(url: str) -> bool:
    return bool(re.search(rf"/{REDACTED}@|[=?&#]{REDACTED}\b", url))


def _redact_query(found: re.Match[str]) -> str:
    query = found[2].rstrip(_PUNCTUATION)
    return found[1] + _PARAMETER.sub(_redact_parameter, query) + found[2][len(query) :]


def _redact_parameter(found: re.Match[str]) -> str:
    name, value = found.groups()
    # A harmless name may hold another URL, encoded, with secrets of its own.
    if _HARMLESS.fullmatch(name or value.rstrip("=")) and not re.search("%3F|%3A.*%40", value, re.IGNORECASE):
        return found[0]
    return f"{name}={REDACTED}" if name else REDACTED
