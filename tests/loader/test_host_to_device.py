"""The order of uploads and of the waits between the streams. The meta device stands in for a GPU."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from plait.core.program import Backward, Forward, Microbatch, Recompute, Slices
from plait.devices import Description
from plait.loader import host_to_device
from plait.models.inputs import TextInputs
from tests.support.models.backbones import item_inputs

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
    monkeypatch.setattr(Description, "is_gpu", True)
    monkeypatch.setattr(host_to_device, "_streams", lambda _: (module, stream_called("side")))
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
    inputs = {
        each: item_inputs([torch.ones(each.members[0], dtype=torch.uint8)])
        for each in (FIRST, SECOND, SLICED)
    }
    uploading = host_to_device.InputPrefetcher(inputs, actions, torch.device("meta"))

    def copy(member):
        return ["side waits", f"side copies {member}"]

    for microbatch, expected in [
        (FIRST, [*copy(0), "main waits", *copy(2)]),
        (SECOND, [*copy(1), "main waits"]),
        (SLICED, ["main waits", *copy(2)]),
        (SLICED, ["main waits"]),
    ]:
        log.clear()
        (item,) = uploading.take(microbatch).items
        assert log == expected and item.is_meta and item.shape == microbatch.members
    assert not uploading.copied and not uploading.upcoming


def test_a_pass_goes_in_one_copy_and_arrives_unchanged(monkeypatch):
    rng = np.random.default_rng(0)
    arrays = TextInputs(
        lengths=[2**63, 1],
        input_ids=[
            rng.integers(256, size=(5, 7, 3), dtype=np.uint8).transpose(2, 0, 1),
            rng.random(9, np.float32),
        ],
        position_ids=rng.integers(99, size=(3, 11)),
        targets=np.zeros(0, np.int64),
        cu_seqlens=np.array([0, 11], np.int32),
        output_positions=np.arange(3),
        loss_weights=np.array([True, False]),
    )
    device, stream = torch.device("cpu"), mock.MagicMock()
    monkeypatch.setattr(Description, "is_gpu", True)
    monkeypatch.setattr(host_to_device, "_streams", lambda _: (stream, stream))
    inputs = {
        FIRST: host_to_device.pin(arrays, device),
        SLICED: host_to_device.as_meta(arrays),
    }
    uploading = host_to_device.InputPrefetcher(inputs, [Forward(each, keep=True) for each in inputs], device)
    with torch.profiler.profile() as profile:
        whole, meta = uploading.take(FIRST), uploading.take(SLICED)
    assert [event.name for event in profile.events()].count("aten::copy_") == 1
    assert whole.position_ids.data_ptr() != inputs[FIRST].position_ids.data_ptr()
    expected = arrays.map(np.ndarray, torch.from_numpy)
    for name in vars(arrays).keys() - {"features"}:
        torch.testing.assert_close(getattr(whole, name), getattr(expected, name), rtol=0, atol=0)
    assert [(each.is_meta, each.shape, each.dtype) for each in meta.input_ids] == [
        (True, each.shape, each.dtype) for each in whole.input_ids
    ]
