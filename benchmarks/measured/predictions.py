"""Each strategy on two ranks, measured, beside what the simulator predicts from a profile.

The work is that of `versus_trainer`. The second epoch is timed, since the first maps its memory and so
stalls on a virtual machine. Tensor memory is the peak of PyTorch's own allocations, in further runs.
"""

import argparse
import gc
import os
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import plait
from benchmarks import workload
from benchmarks.ranks import run_ranks
from plait.distributed.events import Started, Stepped
from plait.executor.executor import Executor
from plait.recipe import load_recipe
from plait.training.main import train_rank
from plait.training.setup import profile_rank

STEPS = 3
CHOICES = [
    "strategy=monolithic layout.backbone.pp=2",
    "strategy=disttrain",
    "strategy=orchmllm",
    "strategy=optimus layout.backbone.pp=2",
    "strategy=auto",
]


def recipe_of(folder, keys=""):
    return workload.recipe_of(folder, 2 * STEPS, workload.BATCH // 2, keys)


def trained(recipe):
    """The recipe as it was filled in, and the mean seconds of its second epoch's steps, on rank 0."""
    events = []
    train_rank(recipe, events.append, restart=True)
    steps = [each.metrics for each in events if isinstance(each, Stepped)]
    found = [next((each.recipe for each in events if isinstance(each, Started)), None)]
    dist.broadcast_object_list(found)
    return found[0], sum(each.step_s for each in steps[STEPS:]) / STEPS


def peak_tensor_bytes(recipe):
    """The tensors alive as a step begins, and the most that the profiler then sees allocated beyond them."""
    run, peaks = Executor.run, [None] * dist.get_world_size()
    steps = []

    def watched(*arguments, **options):
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
        alive = sum(
            {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values()
        )
        del tensors
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as seen:
            result = run(*arguments, **options)
        events = sorted(seen.profiler.kineto_results.events(), key=lambda each: each.start_ns())
        steps.append(alive + max(accumulate(each.nbytes() for each in events if each.name() == "[memory]")))
        return result

    gc.collect()
    with mock.patch.object(Executor, "run", watched):
        trained(load_recipe(recipe, [f"train.steps={STEPS}"]))
    dist.all_gather_object(peaks, max(steps))
    return max(peaks)


def compare(folder, choices):
    def say(text):
        if dist.get_rank() == 0:
            print(text, flush=True)

    cluster = folder / "cluster.json"
    say(
        "| settings | measured s | predicted s | error | measured GB | predicted GB | error |\n"
        + "|---" * 7
        + "|"
    )
    for keys in choices:
        # Afresh each time, since a shared machine's speed drifts.
        profile_rank(recipe_of(folder), lambda _: None, file=cluster)
        recipe, seconds = trained(recipe_of(folder, keys))
        peak = peak_tensor_bytes(recipe) / 1e9
        if dist.get_rank() == 0:
            found = plait.simulate(recipe, cluster=cluster)
            pairs = (seconds, found["step_s"]), (peak, found["peak_memory_gb"])
            cells = (f"{real:.2f} | {own:.2f} | {own / real - 1:+.1%}" for real, own in pairs)
            say(f"| `{keys}` | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("choices", nargs="*", default=CHOICES, help="each a line of overrides under parallel")
    choices = parser.parse_args().choices
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        compare(Path(os.environ["PLAIT_CACHE"]), choices)
        dist.destroy_process_group()
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PLAIT_CACHE"] = scratch
        workload.save_model(Path(scratch, "model"))
        workload.save_rows(Path(scratch, "rows.jsonl"), STEPS * workload.BATCH // 2, seed=0)
        run_ranks(2, "benchmarks.measured.predictions", *sys.argv[1:])


if __name__ == "__main__":
    main()
