"""Past each limit, at its real value, the refusal is clear and takes little memory or time."""

import io
import re
import struct
import subprocess
import sys
import tarfile
import zlib

import pytest

from plait.data import limits
from tests.data.saving import as_jsonl, as_parquet, gzipped, picture, recording, save, sound
from tests.support.checkout import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

READ_UNDER_CAPS = """
import resource, sys
from pathlib import Path
import pyarrow.parquet, soundfile, soxr
from plait.core.errors import PlaitError, RowError
from plait.data.media.audio import load_clip
from plait.data.media.images import load_image
from tests.support.data.opening import conversations, open_path

mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (400 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in sys.argv[1:]:
    try:
        for row in conversations(open_path(Path(path))):
            [*map(load_image, row.images), *(load_clip(clip, 16_000) for clip in row.audios)]
        print("read")
    except (PlaitError, RowError) as error:
        print(ascii(str(error)))
"""


def bomb(opening, mebibytes=600):
    """Gzipped, and more than the cap when it is not."""
    return gzipped(opening) + gzipped(b"a" * limits.MIB) * mebibytes


def vast_picture():
    header = b"IHDR" + struct.pack(">IIBBBBB", 14_000, 14_000, 8, 2, 0, 0, 0)
    return picture()[:12] + header + struct.pack(">I", zlib.crc32(header)) + picture()[33:]


def tar_header(name, size, kind=tarfile.REGTYPE):
    header = tarfile.TarInfo(name)
    header.size, header.type = size, kind
    return header.tobuf()


def tar_of_one(name, mebibytes):
    return bomb(tar_header(name, mebibytes * limits.MIB), mebibytes) + gzipped(bytes(1024))


def naming(kind, name, content):
    return {"rows.jsonl": as_jsonl([{kind: name, "text": "A"}]), name: content}


def nested(depth):
    return [nested(depth - 1)] if depth else "A"


def yaml_bomb():
    card = io.StringIO()
    card.write("---\na0: &a0 [x, x]\n")
    card.writelines(f"a{at + 1}: &a{at + 1} [*a{at}, *a{at}]\n" for at in range(40))
    return card.getvalue() + "configs: [{config_name: *a40, data_files: [*a40]}]\n---\n"


CASES = {
    "pixels": (naming("image", "a.png", vast_picture()), "more than 178,956,970 pixels"),
    "seconds": (naming("audio", "a.wav", recording(sound(0, 730_000), rate=100)), "2 hours"),
    "a line's bytes": ({"a.jsonl.gz": bomb('{"text": "')}, "limit of 64 MiB"),
    "an element's bytes": ({"a.json.gz": bomb('[{"text": "')}, "limit of 64 MiB"),
    "a cell's bytes": ({"a.csv.gz": bomb('text,id\n"')}, "limit of 64 MiB"),
    "plain text's bytes": ({"a.txt.gz": bomb("A")}, "limit of 64 MiB"),
    "a member's text": ({"a.tgz": tar_of_one("0.txt", 65)}, "limit of 64 MiB"),
    "a member's bytes": (
        {"a.tgz": gzipped(tar_header("0.txt", 1) + b"A".ljust(512, b"\0")) + tar_of_one("0.png", 513)},
        "limit of 512 MiB",
    ),
    "a header's bytes": (
        {"a.tgz": bomb(tar_header("a", 600 * limits.MIB, tarfile.GNUTYPE_LONGNAME))},
        "damaged tar",
    ),
    "nesting": ({"a.jsonl": as_jsonl([{"text": "A", "more": nested(64)}])}, "limit is 64 levels"),
    "endless nesting": ({"a.jsonl": '{"text":' * 10**6}, "limit is 64 levels"),
    "endless nesting in an array": ({"a.json": "[" * 10**6}, "limit is 64 levels"),
    "nesting in parquet": ({"a.parquet": as_parquet([{"text": "A", "more": nested(70)}])}, "nested|deep"),
    "names": ({"{0..9999}{0..9999}.tar": None}, "more than 1,000,000 names"),
    "a range of names": ({"{0..99999999999}.tar": None}, "more than 1,000,000 names"),
    "a card's aliases": ({"": None, "README.md": yaml_bomb()}, "README.md"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    paths = []
    for files, _ in CASES.values():
        folder = tmp_path_factory.mktemp("limit")
        if present := {name: content for name, content in files.items() if content}:
            save(folder, present)
        paths.append(folder / next(iter(files)))
    command = [sys.executable, "-uc", READ_UNDER_CAPS, *paths]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200, check=False)
    return dict(zip(CASES, done.stdout.splitlines(), strict=False)), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_limit_is_named_within_400_mib_and_20_s_for_them_all(refusals, name):
    said, crash = refusals
    assert re.search(CASES[name][1], said.get(name, "")), said.get(name, crash)
