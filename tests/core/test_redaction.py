import pickle

import pytest

from plait.core.errors import PlaitError, RankError, RowError
from plait.core.redaction import is_redacted, redact
from plait.data.files.rows import brief

REDACTED = {
    "https://alice:hush@host/a.jsonl": "https://#@host/a.jsonl",
    "https://hush@host:8080/a@2x.png": "https://#@host:8080/a@2x.png",
    "https://alice:hu@sh@host/a@2x.png": "https://#@host/a@2x.png",
    "HTTP://:hush@[::1]:80/a": "HTTP://#@[::1]:80/a",
    "s3://KEY:hu/s+h@bucket/a.tar": "s3://#@bucket/a.tar",
    "s3://KEY:/hush@bucket/a.tar": "s3://#@bucket/a.tar",
    "https://alice:hu#s?h@host/a": "https://#@host/a",
    "tls://alice:1234@scheduler:8786": "tls://#@scheduler:8786",
    "no folder /home/https:/alice:hush@host/a.": "no folder /home/https:/#@host/a.",
    r'"https:\/\/alice:hush@host\/a?sig=hush"': r'"https:\/\/#@host\/a?sig=#"',
    "https://host/a?X-Amz-Signature=hush&versionId=3": "https://host/a?X-Amz-Signature=#&versionId=3",
    "https://host/a?download=true&k=hush==, row 3": "https://host/a?download=true&k=#, row 3",
    "https://host/a?aHVzaA==": "https://host/a?#",
    "https://host/a?file=https://other/b?token=hush": "https://host/a?file=https://other/b?token=#",
    "https://host/a?file=https%3A%2F%2Fother%2Fb%3Ftoken%3Dhush": "https://host/a?file=#",
    "https://host/a;jsessionid=hush.node1, row 3": "https://host/a;jsessionid=#, row 3",
    "the image 'https://host/a b.png?sig=hush' is gone": "the image 'https://host/a b.png?sig=#' is gone",
    "gave up (url: /a?token=hush).": "gave up (url: /a?token=#).",
}
UNCHANGED = [
    "https://host:8080/a@2x.png?id=7&download",
    "http://[::1]:80/a@2x.png",
    "hf://datasets/owner/name@main/*.parquet",
    "abfss://container@account.dfs.core.windows.net/a.tar",
    "s3://bucket/shard-00??.tar",
    "C:/me@work/a.png",
    "Is https://host:80 up? Ask me@host.",
]


@pytest.mark.parametrize(("text", "expected"), REDACTED.items())
def test_a_secret_is_replaced_and_the_rest_is_kept(text, expected):
    assert redact(text) == redact(redact(text)) == expected.replace("#", "REDACTED")
    assert is_redacted(redact(text)) and not is_redacted(text)


def test_a_token_in_a_fragment_is_replaced():
    assert redact("https://host/a#access_token=hush") == "https://host/a#access_token=REDACTED"


@pytest.mark.parametrize("text", UNCHANGED)
def test_what_holds_no_secret_stays(text):
    assert redact(text) == text


@pytest.mark.parametrize("kind", [PlaitError, RowError, RankError])
def test_an_error_carries_no_secret(kind):
    assert b"hush" not in pickle.dumps(kind("https://alice:hush@host/a?sig=hush is gone"))


def test_a_url_that_is_cut_short_shows_no_secret():
    assert "hush" not in brief(f"https://alice:{'hush' * 30}@host/a")
