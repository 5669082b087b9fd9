"""What a rank must do, or must not, before and beside its steps."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from plait.core.parts import BACKBONE
from plait.distributed.world import World, gather_over
from plait.loader import heaviest_step, tasks
from plait.loader.data_loader import DataLoader
from plait.training import memory_check


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@contextmanager
def tried(what):
    """One of the run's own `steps` is tried, or the `bound`, and the random state is left as it was."""
    run = memory_check.MemoryCheck.run

    def checked(*arguments):
        before = torch.get_rng_state()
        run(*arguments)
        assert torch.equal(torch.get_rng_state(), before)

    with (
        mock.patch.object(heaviest_step, "_FEW_ROWS", 0 if what == "bound" else heaviest_step._FEW_ROWS),
        mock.patch.object(memory_check.MemoryCheck, "run", checked),
        spy(memory_check, "_dummy_step") as blank,
    ):
        yield
    blank.assert_called_once()
    assert (blank.call_args.args[0].step is None) == (what == "bound")


@contextmanager
def outlined():
    """A rank decodes the items of its first stages alone, and has no pixels for its later ones."""
    prepare, steps = DataLoader._prepare, []

    def noted(*arguments):
        steps.append(prepare(*arguments))
        return steps[-1]

    with mock.patch.object(DataLoader, "_prepare", noted), spy(tasks, "payloads") as decode:
        yield
    items = [
        (each.stage, item)
        for step in steps
        for each, inputs in step.inputs.items()
        if each.phase != BACKBONE
        for item in inputs.items
    ]
    assert all(item.is_meta == bool(stage) for stage, item in items)
    assert sum(len(call.args[2]) for call in decode.call_args_list) == sum(not stage for stage, _ in items)
    assert any(gather_over(any(stage for stage, _ in items), dist.group.WORLD)), "no part has a later stage"


@contextmanager
def warmed():
    """Every group and peer that the steps use was used before the memory was last measured."""
    used, before, memory_left = set(), set(), World.memory_left

    def measured(world):
        before.update(used)
        worlds.append(world)
        return memory_left(world)

    def noting(owner, name, uses):
        original = getattr(owner, name)

        def call(*arguments, **options):
            used.update(uses(*arguments, **options))
            return original(*arguments, **options)

        return mock.patch.object(owner, name, call)

    def collective(group, *_, **__):
        return [(group, "collective")] * (group.size() > 1)

    def moving(way):
        return lambda group, _, peer, *__: [(group, way, peer)]

    worlds = []
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(World, "memory_left", measured))
        for name in ("allreduce", "broadcast"):
            stack.enter_context(noting(dist.ProcessGroup, name, collective))
        for name in ("send", "recv"):
            stack.enter_context(noting(dist.ProcessGroup, name, moving(name)))
        yield
    on_devices = {worlds[0].tensors, *worlds[0].subgroups.values()}
    assert {each for each in used if each[0] in on_devices} <= before
    assert any(
        gather_over(any(each[0] in on_devices and each[1] == "send" for each in used), dist.group.WORLD)
    )
