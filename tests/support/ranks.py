"""Runs many recipes in one set of ranks, under conditions that a CPU would not meet by itself."""

import pickle
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

from tests.support.processes import forks, shortcuts
from tests.support.processes.forks import ENVIRONMENT


def torchrun(ranks, *arguments, timeout=600):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", *map(str, arguments)]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=timeout)


def run_recipes(ranks, jobs, folder, *, fresh=False):
    """`jobs` pairs each recipe with the conditions that `_simulating` describes, and any `last` step.

    `fresh` ranks are no forks, so each orders its sets differently, as in a real run.
    """
    from tests.support.data.servers import closed_port

    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    seconds = 600 + sum(200 if conditions.get("compiled") else 20 for _, conditions in jobs)
    with closed_port() as port:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    command = [sys.executable, "-m", "tests.support.ranks", folder / "jobs"]
    own = (dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks))
    result = forks.run([(command, ENVIRONMENT | shared | each) for each in own], timeout=seconds, fresh=fresh)
    assert result.returncode == 0, result.stderr[-6000:]


def once_each(run):
    """Caches a failure too, or each row of a table would start the ranks again."""

    @cache
    def attempt(key):
        try:
            return run(key)
        except (AssertionError, subprocess.TimeoutExpired) as failure:
            return failure

    def result_of(key):
        if isinstance(result := attempt(key), Exception):
            raise result
        return result

    return result_of


@contextmanager
def _simulating(
    nodes=None,
    held_tokens=None,
    joined_tokens=None,
    symmetric=False,
    most_read=None,
    performs=(),
    searched=False,
    staggered=False,
    compiled=None,
    tried=None,
    outlined=False,
    warmed=False,
):
    """Plans as if the ranks were on these nodes, or had room for only so many encoder activations.

    `symmetric` takes the path of symmetric memory, with PyTorch's own stand-ins for its GPU operations.
    `most_read` is the share of the model that a rank may read before it trains. `performs` has
    phrases that some rank's program must contain. Unless `searched`, what is open gets the plainest choice.
    `joined_tokens` joins an encoder's passes as a GPU does, and requires that some are joined.
    `staggered` moves buckets as a GPU does, and requires that some move inside the backbone's passes.
    `compiled` requires that every block is compiled: to `kernels`, or only to `graphs`.
    `tried`, `outlined` and `warmed` are those of `tests.support.spies`.
    """
    import torch

    from plait.core.parts import BACKBONE
    from plait.core.program import format_program
    from plait.executor.executor import Executor
    from plait.parallel import parallelize
    from plait.training import planning
    from tests.support import spies
    from tests.support.compiling import every_block_compiled

    make_plan, plans = planning.make_plan, []

    def altered(*arguments):
        plan = make_plan(*arguments)
        if nodes:
            plan = replace(plan, node_of_rank=nodes[: plan.ranks])
        sizes = {"held_tokens": held_tokens, "joined_tokens": joined_tokens}
        given = {key: size for key, size in sizes.items() if size is not None}
        phases = {name: replace(phase, **given) for name, phase in plan.phases.items()}
        plans.append(replace(plan, phases=phases))
        return plans[-1]

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(planning, "make_plan", altered))
        if not searched:
            stack.enter_context(mock.patch.object(planning, "is_settled", return_value=True))
        if symmetric:
            from torch.distributed import _symmetric_memory as memory

            library = stack.enter_context(torch.library._scoped_library("symm_mem", "IMPL"))
            library.impl("fused_all_gather_matmul", memory._fused_all_gather_matmul_fallback, "CPU")
            library.impl("fused_matmul_reduce_scatter", memory._fused_matmul_reduce_scatter_fallback, "CPU")
            probe = stack.enter_context(
                mock.patch.object(parallelize, "has_symmetric_memory", return_value=True)
            )
        if performs:
            # A profile that another test has left would make the program depend on the machine's load.
            stack.enter_context(mock.patch.object(planning.Planning, "_cached_profile", return_value=None))
        if "for the weights" in performs:
            # Whether or not splitting pays in so small a step.
            stack.enter_context(
                mock.patch("plait.schedule.order.bubble_filling.FilledSchedule.__lt__", lambda *_: True)
            )
        if staggered:
            stack.enter_context(_staggered())
        if compiled:
            stack.enter_context(every_block_compiled(kernels=compiled == "kernels"))
        if joined_tokens:
            stack.enter_context(_joining())
        if tried:
            stack.enter_context(spies.tried(tried))
        if outlined:
            stack.enter_context(spies.outlined())
        if warmed:
            stack.enter_context(spies.warmed())
        if most_read:
            stack.enter_context(_reading_at_most(most_read))
        run = stack.enter_context(mock.patch.object(Executor, "run", autospec=True, side_effect=Executor.run))
        yield
        if performs:
            programs = _of_every_rank(run.call_args.args[1].compiled.actions)
            assert all(phrase in format_program(programs) for phrase in performs), format_program(programs)
        if symmetric:
            # Only a tensor-parallel group within one node may use it.
            plan, rank = plans[-1], torch.distributed.get_rank()
            spanned = {plan.node_of_rank[each] for each in plan.phases[BACKBONE].tp_group(rank)}
            assert probe.called == (len(spanned) == 1)
            assert any(_of_every_rank(probe.called))


@contextmanager
def _staggered():
    """Gradients leave the moment that they are posted, and weights are NaN until they are waited for."""
    import torch

    from plait.distributed import collectives
    from plait.executor.forward_backward import Passes
    from plait.parallel import overlap

    inside, seen = [], set()

    def noting(name):
        original = getattr(Passes, name)

        def run(*arguments, **options):
            inside.append(name)
            original(*arguments, **options)
            inside.pop()

        return mock.patch.object(Passes, name, run)

    def reduce(rows, group):
        seen.update(("reduce", name) for name in inside)
        return collectives.start_reduce_scatter(rows, group)

    def gather(rows, group):
        pending = collectives.all_gather(copy := rows.clone(), group)
        rows.fill_(torch.nan)

        def wait():
            seen.update(("gather", name) for name in inside)
            collectives.wait_for(pending)
            rows.copy_(copy)

        return [wait]

    moving = mock.patch.multiple(overlap, reduce_scatter=reduce, all_gather=gather)
    with noting("forward"), noting("backward"), moving:
        yield
    assert set().union(*_of_every_rank(seen)) == {("reduce", "backward"), ("gather", "forward")}


@contextmanager
def _joining():
    from plait.schedule.order.flat import _RankItems

    join, saved = _RankItems.joined, []

    def counted(share, forwards):
        joined = join(share, forwards)
        saved.append(len(forwards) - len(joined))
        return joined

    with mock.patch.object(_RankItems, "joined", counted):
        yield
    assert sum(_of_every_rank(sum(saved))) > 0, "no passes were joined"


def _of_every_rank(value):
    import torch.distributed as dist

    from plait.distributed.world import gather_over

    return gather_over(value, dist.group.WORLD)


def _reading_at_most(share):
    from plait.models.weights.tensor_files import FileTensor
    from plait.training import loading

    read, place = FileTensor.__getitem__, loading.place

    def counted(lazy_model, *arguments, **options):
        numbers = sum(weight.numel() for weight in lazy_model.module.parameters())
        tensors = []
        with mock.patch.object(
            FileTensor, "__getitem__", lambda *key: tensors.append(read(*key)) or tensors[-1]
        ):
            placed = place(lazy_model, *arguments, **options)
        assert 0 < sum(tensor.numel() for tensor in tensors) <= share * numbers
        return placed

    return mock.patch.object(loading, "place", counted)


def train_until(recipe, last=None):
    """The last rank is sent SIGTERM in the `last` step."""
    import torch.distributed as dist

    from plait.training.loop import Trainer
    from plait.training.main import train_rank

    step = Trainer._step

    def signalled(trainer, prepared, index, *arguments):
        if index + 1 == last and dist.get_rank() == dist.get_world_size() - 1:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, prepared, index, *arguments)

    with mock.patch.object(Trainer, "_step", signalled), suppress(*[SystemExit] * bool(last)):
        train_rank(recipe, lambda event: None, restart=False)


if __name__ == "__main__":
    from plait.core.garbage_collection import frozen_for_gc

    with frozen_for_gc():
        import torch.distributed as dist

        from plait.core import plan
        from plait.executor import loss
        from plait.models.weights import saving, tensor_files
        from plait.parallel import zero1
        from tests.support.gpu import share_gpus

    # Small enough for a tiny model to fill several buckets, chunks and files, as a real one does.
    zero1._BUCKET_NUMBERS.update(cpu=5000, cuda=5000)
    loss.CHUNK_LOGITS.update(cpu=5000, cuda=5000)
    plan.LEAST_CHUNK_TOKENS.update(cpu=16, cuda=16)
    tensor_files._NUMBERS_PER_READ, saving._SHARD_BYTES = 2000, 150_000
    jobs = pickle.loads(Path(sys.argv[1]).read_bytes())
    if any(recipe.parallel.device_type == "cuda" for recipe, _ in jobs):
        share_gpus()
    dist.init_process_group("gloo")
    with (
        shortcuts.sizing_generators_once(),
        shortcuts.on_one_thread(),
        shortcuts.keeping_weight_files_open(),
    ):
        for recipe, conditions in jobs:
            with _simulating(**{key: value for key, value in conditions.items() if key != "last"}):
                train_until(recipe, conditions.get("last"))
    # Rank 0 keeps the store, which the others use until they have finished.
    dist.barrier()
    dist.destroy_process_group()
