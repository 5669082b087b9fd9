"""Rows and media saved as other programs save them."""

import base64
import csv
import gzip
import io
import json
import tarfile
import wave

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet


def picture(seed=0, size=(24, 16), file_format="PNG"):
    file = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file, file_format)
    return file.getvalue()


def sound(seed=0, frames=4000):
    return np.random.default_rng(seed).integers(-9000, 9000, frames).astype("<i2")


def recording(samples, rate=16_000):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


def in_base64(content):
    return base64.b64encode(content).decode()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, **dialect):
    """A list or an object goes in its cell as JSON."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), **dialect)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()})
    return text.getvalue()


def as_table(rows, features=None):
    keys = dict.fromkeys(key for row in rows for key in row)
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    return pyarrow.table({key: [row.get(key) for row in rows] for key in keys}, metadata=metadata)


def as_parquet(rows, features=None, **options):
    file = io.BytesIO()
    parquet.write_table(as_table(rows, features), file, **options)
    return file.getvalue()


def as_arrow(rows, writer=pyarrow.ipc.new_stream):
    file, table = io.BytesIO(), as_table(rows)
    with writer(file, table.schema) as stream:
        stream.write_table(table)
    return file.getvalue()


def as_tar(files, **options):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as archive:
        for name, content in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(content := as_bytes(content))
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def gzipped(content):
    return gzip.compress(as_bytes(content), mtime=0)


def as_bytes(content):
    if isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False)
    return content.encode() if isinstance(content, str) else content


def saved_to_disk(rows):
    """The files that `datasets.Dataset.save_to_disk` leaves."""
    shard = "data-00000-of-00001.arrow"
    return {
        shard: as_arrow(rows),
        "state.json": {"_data_files": [{"filename": shard}]},
        "dataset_info.json": {},
    }


def below(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def save(folder, files):
    """Gives the first file's path."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder / next(iter(files))


# Each takes rows that JSON can hold, and gives the files that hold them.
CONTAINERS = {
    "array": lambda rows: {"rows.json": json.dumps(rows, indent=2)},
    "lines": lambda rows: {"rows.jsonl": as_jsonl(rows)},
    "lines from Windows": lambda rows: {"ROWS.JSON": as_jsonl(rows).replace("\n", "\r\n").encode("utf-16")},
    "gzipped lines": lambda rows: {"rows.jsonl.gz": gzipped(as_jsonl(rows))},
    "an object's list": lambda rows: {"rows.json": {"version": 1, "data": rows}},
    "csv": lambda rows: {"rows.csv": as_csv(rows)},
    "csv from Excel": lambda rows: {"rows.csv": as_csv(rows, delimiter=";").encode("utf-8-sig")},
    "tsv": lambda rows: {"rows.tsv": as_csv(rows, delimiter="\t")},
    "parquet": lambda rows: {"rows.parquet": as_parquet(rows, row_group_size=2)},
    "arrow": lambda rows: {"rows.arrow": as_arrow(rows)},
    "feather": lambda rows: {"rows.feather": as_arrow(rows, pyarrow.ipc.new_file)},
    "tar": lambda rows: {"rows.tar": as_tar({f"{at}.json": row for at, row in enumerate(rows)})},
}
