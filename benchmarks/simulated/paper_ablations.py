"""The three papers' ablations, simulated. Each changes one technique of a plan that is otherwise the same."""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.simulated.comparison import on_uniform_text
from plait.planner.prediction import predict
from plait.recipe import load_recipe
from tests.support.settings import SETTINGS, WORKLOADS_HELP, Setting, best_plan, encoder, llama, on_all_cores

BACKBONES = {
    "7B": llama(32, 4096, 11008, 32, 32),
    "13B": llama(40, 5120, 13824, 40, 40),
    "70B": llama(80, 8192, 28672, 64),
}
DEVICES, BATCH = "a800:96", 768
_ALONE = "strategy=disttrain schedule.reorder=[] schedule.overlap=false"
TECHNIQUES = {
    "`intra`": "schedule.reorder=[intra]",
    "`inter`": "schedule.reorder=[inter]",
    "overlap": "schedule.overlap=true",
    "all three": "schedule.reorder=[intra,inter] schedule.overlap=true",
}
FROZEN = {
    "projectors": ["vision", "backbone", "image_generator"],
    "encoder": ["backbone", "image_generator"],
    "backbone": ["vision", "image_generator"],
    "generator": ["vision", "backbone"],
}
PHASES = {
    "nothing": "schedule.balance=[] schedule.nodewise=false",
    "the backbone": "schedule.balance=[backbone] schedule.nodewise=false",
    "and vision": "schedule.balance=[backbone,vision] schedule.nodewise=false",
    "and audio": "schedule.nodewise=false",
    "and node-wise": "",
}
OPTIMUS_LAYOUT = (
    "strategy=optimus layout.backbone.tp=8 layout.backbone.pp=8 layout.backbone.virtual_stages=12"
)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(title, *cells):
    print(f"\n{title}\n")
    row(*cells)
    print("|---" * len(cells) + "|")


def changed(best, setting, folder, keys):
    _, sizes, cluster, workload = setting.problem(folder)
    recipe = load_recipe(best.recipe, [f"parallel.{key}" for key in keys.split()])
    return predict(recipe, sizes, cluster, workload.batches)


def gain(slow, quick):
    return f"{slow.step_s / quick.step_s:.2f}" if slow and quick else "does not fit"


def techniques(name, folder):
    setting = drawing_setting(name)
    plain, alone = (best_plan(setting, folder, keys) for keys in ("strategy=monolithic", _ALONE))
    others = (gain(alone, alone and changed(alone, setting, folder, keys)) for keys in TECHNIQUES.values())
    return name, gain(plain, alone), *others


def frozen(name, folder):
    settings = (replace(drawing_setting(name), freeze=parts) for parts in FROZEN.values())
    pairs = (
        [best_plan(each, folder, f"strategy={way}") for way in ("monolithic", "disttrain")]
        for each in settings
    )
    return name, *(gain(*pair) for pair in pairs)


def drawing_setting(name):
    return Setting(BACKBONES[name], encoder(32, 1280, 5120), DEVICES, BATCH, "paint", draws=True)


def disttrain(folder):
    cases = [(name,) for name in BACKBONES]
    title = f"DistTrain on {DEVICES}: orchestration over monolithic, then each technique over orchestration"
    heading(title, "backbone", "orchestration", *TECHNIQUES)
    for cells in on_all_cores(techniques, cases, folder):
        row(*cells)
    heading("DistTrain over monolithic, by what learns beside the projectors", "backbone", *FROZEN)
    for cells in on_all_cores(frozen, cases, folder):
        row(*cells)


def orchmllm(folder):
    setting = replace(SETTINGS["OrchMLLM 84B"], cluster="h100:128", batch=1024)
    best = best_plan(setting, folder, "strategy=orchmllm")
    heading(
        f"OrchMLLM 84B on {setting.cluster}", "balanced", "MFU", "peak GB", "share of the time in transfers"
    )
    for name, keys in PHASES.items():
        found = changed(best, setting, folder, keys)
        row(name, f"{found.mfu:.1%}", f"{found.peak_bytes / 1e9:.0f}", f"{found.idle['transfers']:.2%}")


def optimus(folder):
    title = "Optimus 197B: seconds a step, and the share of the unfilled step's encoding that is hidden"
    heading(title, "GPUs", "backbone alone", "no filling", "coarse", "fine")
    for count in (1536, 2048, 3072):
        setting = replace(SETTINGS["Optimus 197B"], cluster=f"h100:{count}")
        best = best_plan(setting, folder, f"{OPTIMUS_LAYOUT} microbatch_tokens=4096")
        text = on_uniform_text(setting, folder)
        alone = best_plan(text, folder, f"{OPTIMUS_LAYOUT} microbatch_tokens=4096").step_s
        none, *filled = (
            changed(best, setting, folder, f"schedule.bubbles={each}").step_s
            for each in ("none", "coarse", "fine")
        )
        row(
            count,
            f"{alone:.2f}",
            f"{none:.2f}",
            *(f"{each:.2f} ({(none - each) / (none - alone):.0%})" for each in filled),
        )


def main():
    papers = {each.__name__: each for each in (disttrain, orchmllm, optimus)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="?", type=Path, help=WORKLOADS_HELP)
    parser.add_argument("--only", choices=papers)
    options = parser.parse_args()
    for name in [options.only] if options.only else papers:
        papers[name](options.workloads)


if __name__ == "__main__":
    main()
