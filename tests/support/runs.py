"""Runs in this process, and what runs have left."""

import os
import signal
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support.processes.shortcuts import on_one_thread
from tests.support.tiny import read_lines

_TIMES = {"step_s", "data_wait_s", "mfu", "val_s"}


def history(output):
    return [
        {key: value for key, value in line.items() if key not in _TIMES}
        for line in read_lines(output / "metrics.jsonl")
    ]


def assert_close_history(lines, expected):
    assert len(lines) == len(expected)
    for line, known in zip(lines, expected, strict=True):
        for key, value in known.items():
            assert line[key] == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value), key


def weights(folder):
    files = {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}
    assert files
    return files


def assert_same_run(output, expected):
    assert history(output) == history(expected)
    assert read_lines(output / "rejected.jsonl") == read_lines(expected / "rejected.jsonl")
    assert weights(output / "model") == weights(expected / "model")


def train_here(recipe, *, restart=False, last=None, on_step=None):
    """As the only rank, in this process. Gives its events. It is sent SIGTERM in the `last` step."""
    from plait.distributed.events import Started, Stepped
    from plait.training.main import train_rank

    events = []

    def listen(event):
        events.append(event)
        done = event.metrics.step if isinstance(event, Stepped) else None
        if on_step and done:
            on_step(done)
        if last and (done == last - 1 or (isinstance(event, Started) and last == 1)):
            signal.raise_signal(signal.SIGTERM)

    with (
        tempfile.TemporaryDirectory() as scratch,
        on_one_thread(),
        mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1"),
        pytest.raises(SystemExit, match="143") if last else nullcontext(),
    ):
        try:
            train_rank(recipe, listen, restart=restart, rendezvous=Path(scratch, "rendezvous"))
        finally:
            # A rank that fails leaves this to the end of its process.
            if dist.is_initialized():
                dist.destroy_process_group()
    return events
