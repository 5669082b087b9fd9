"""Comparing what two runs have left."""

from tests.support.tiny import read_lines

_TIMES = {"step_s", "data_wait_s", "mfu", "val_s"}


def history(output):
    return [
        {key: value for key, value in line.items() if key not in _TIMES}
        for line in read_lines(output / "metrics.jsonl")
    ]


def weights(folder):
    files = {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}
    assert files
    return files


def assert_same_run(output, expected):
    assert history(output) == history(expected)
    assert read_lines(output / "rejected.jsonl") == read_lines(expected / "rejected.jsonl")
    assert weights(output / "model") == weights(expected / "model")
