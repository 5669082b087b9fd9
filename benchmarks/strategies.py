"""Every strategy with the same backbone layout, simulated for an 8B model on 64 H100s."""

import argparse
from dataclasses import replace
from pathlib import Path

from plait.core.parts import ENCODERS
from plait.core.shapes import BatchShape
from plait.planner.prediction import predict
from plait.planner.search.best_first import Search
from plait.schedule.compiler import compile_all
from plait.simulator.memory import peak_activations
from tests.support.settings import SETTINGS, STRATEGIES, WORKLOADS_HELP, encoder, shapes_of

LAYOUTS = {"`tp: 2, pp: 4`": (2, 4), "`pp: 4`": (1, 4), "`tp: 4`": (4, 1), "`dp: 64`": (1, 1)}
EVERYDAY = SETTINGS["Everyday 8B, native"]
WORKLOADS = {
    "documents": replace(EVERYDAY, data="documents"),
    "native": EVERYDAY,
    "omni": replace(EVERYDAY, data="omni", audio=encoder(32, 1280, 5120)),
    "paint": replace(EVERYDAY, data="paint", draws=True),
}


def simulated(setting, folder, keys):
    """Whether or not it fits. The parts that have devices of their own get the best number of them."""
    recipe, sizes, cluster, workload = setting.problem(folder, f"microbatch_tokens=4096 {keys}")
    if "disttrain" not in keys:
        return predict(recipe, sizes, cluster, workload.batches)
    roomy = replace(cluster, gpu=replace(cluster.gpu, memory=2**50))
    return Search(recipe, sizes, roomy, workload).run()[0].prediction


def encoder_gb(plan, samples):
    batch = BatchShape.of(samples)
    return max(peak_activations(actions, batch, plan, ENCODERS) for actions in compile_all(batch, plan)) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="?", type=Path, help=WORKLOADS_HELP)
    folder = parser.parse_args().workloads
    print(
        f"| workload | backbone | {' | '.join(STRATEGIES)} | encoder GB | at 10 times the batch |\n"
        + "|---" * 9
        + "|"
    )
    for name, setting in WORKLOADS.items():
        for layout, (tp, pp) in LAYOUTS.items():
            given = f"tp={tp} pp={pp} recompute=none sharding=optimizer"
            keys = " ".join(f"layout.backbone.{key}" for key in given.split())
            found = {
                strategy: simulated(setting, folder, f"{keys} strategy={strategy}")
                for strategy in STRATEGIES
                if strategy != "orchmllm" or pp == 1
            }
            seconds = [f"{found[each].step_s:.2f}" if each in found else "" for each in STRATEGIES]
            # The same samples over again, since a larger draw would also hold larger items.
            samples = shapes_of(folder, name)[: setting.batch]
            memory = [f"{encoder_gb(found['auto'].plan, samples * times):.1f}" for times in (1, 10)]
            print(f"| {name} | {layout} | {' | '.join(seconds + memory)} |", flush=True)


if __name__ == "__main__":
    main()
