"""The order of uploads and of the waits between the streams. The meta device stands in for a GPU."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from plait.core.program import Backward, Forward, Microbatch, Recompute, Slices
from plait.runtime import uploads

FIRST, SECOND, SLICED = (
    Microbatch(*key) for key in [("backbone", (0,)), ("backbone", (1,)), ("vision", (2,))]
)


def test_each_pass_waits_for_its_own_copy_and_starts_the_next(monkeypatch):
    log, current = [], ["main"]

    def stream_called(name):
        return SimpleNamespace(name=name, wait_stream=lambda other: log.append(f"{name} waits"))

    @contextmanager
    def stream(chosen):
        current.append(chosen.name)
        yield
        current.pop()

    module = SimpleNamespace(current_stream=lambda: stream_called(current[-1]), stream=stream)
    monkeypatch.setattr(uploads, "_streams", lambda _: (module, stream_called("side")))
    monkeypatch.setattr(
        torch.Tensor,
        "copy_",
        lambda _, source, non_blocking: log.append(f"{current[-1]} copies {len(source)}"),
    )
    actions = [
        Forward(FIRST, keep=True),
        Slices(Forward(SLICED, keep=False), range(2), range(2)),
        Forward(SECOND, keep=True),
        Forward(SLICED, keep=False, done=2),
        Forward(Microbatch("vision", ()), keep=True),
        Recompute(SLICED),
        Backward(SLICED),
    ]
    inputs = {each: {"items": [torch.ones(each.members[0])], "notes": ()} for each in (FIRST, SECOND, SLICED)}
    uploading = uploads.Uploads(inputs, actions, torch.device("meta"))

    def copy(member):
        return ["side waits", f"side copies {member}"]

    for microbatch, expected in [
        (FIRST, [*copy(0), "main waits", *copy(2)]),
        (SECOND, [*copy(1), "main waits"]),
        (SLICED, ["main waits", *copy(2)]),
        (SLICED, ["main waits"]),
    ]:
        log.clear()
        (item,) = uploading.take(microbatch)["items"]
        assert log == expected and item.is_meta and item.shape == microbatch.members
    assert not uploading.copied and not uploading.upcoming
