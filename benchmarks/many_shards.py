"""When step 1 starts on 40 shards and on 40,000, with a manifest, from a disk and from S3. Needs rclone."""

import argparse
import io
import json
import os
import tempfile
from pathlib import Path
from statistics import median
from unittest import mock

from PIL import Image

from benchmarks import startup
from tests.data.saving import as_tar
from tests.support.data.servers import S3Server

COUNTS, ROWS, REPEATS = (40, 40_000), 1000, 3


def save_shards(folder, count):
    """One shard under every name."""
    Image.new("RGB", (64, 48), "teal").save(picture := io.BytesIO(), "PNG")
    files = {"png": picture.getvalue(), "txt": " ".join(startup.WORDS[:20])}
    names = [f"{number:05}.tar" for number in range(count)]
    folder.mkdir()
    (folder / names[0]).write_bytes(
        as_tar({f"{row}.{end}": files[end] for row in range(ROWS) for end in files})
    )
    for name in names[1:]:
        os.link(folder / names[0], folder / name)
    (folder / "sizes.json").write_text(json.dumps(dict.fromkeys(names, ROWS)))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        startup.save_model(folder / "model")
        for count in COUNTS:
            save_shards(folder / f"set{count}", count)
        places = {"disk": scratch, "S3": "s3:/"}
        paths = {
            f"{count:,} | {place}": f"{root}/set{count}/{{00000..{count - 1:05}}}.tar"
            for place, root in places.items()
            for count in COUNTS
        }
        with S3Server(folder, listings_kept="1h") as s3, mock.patch.dict(os.environ, s3.settings):
            rounds = [{name: startup.run(folder, paths[name]) for name in paths} for _ in range(REPEATS)]
    print("| shards | on | step 1 starts, s | a rank's peak MB |\n|---|---|---|---|")
    for name in paths:
        least, usual, most = sorted(each[name]["seconds"] for each in rounds)
        peak = median(each[name]["rank"] for each in rounds)
        print(f"| {name} | {usual:.1f} ({least:.1f} to {most:.1f}) | {peak:.0f} |")


if __name__ == "__main__":
    main()
