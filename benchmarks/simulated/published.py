"""Predicts published runs with plait's simulator. docs/design/simulation.md says how rows are read."""

import argparse
import json
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median

from plait.core.errors import PlaitError
from plait.core.parts import BACKBONE, VISION, PartSize, projector_of, transformer_size
from plait.core.program import Backward
from plait.core.shapes import BatchShape, SampleShape
from plait.cost.cluster import GPUS, Cluster
from plait.planner.build import fill_in, make_plan
from plait.planner.prediction import fit_to, play_step
from plait.recipe import load_recipe

RERUNNABLE = ("step", "throughput", "layer")
# A prediction sees only these, and so nothing that was measured.
SETTINGS = (
    "kind", "system", "gpu", "peak_tflops", "gpus", "gpus_per_node", "layers", "hidden", "ffn", "heads",
    "kv_heads", "vocab", "gated_mlp", "flash_attention", "seq", "global_batch", "micro_batch", "tp", "pp",
    "dp", "cp", "virtual_stages", "schedule", "recompute", "sequence_parallel", "encoder",
    "encoder_tokens_per_sample",
)  # fmt: skip
# The longest sequence that Megatron-LM's own softmax kernel took before FlashAttention replaced it.
LONGEST_UNFUSED = 2048
HEAD_WIDTH = 128
ALIASES = {"hopper": "h100", "h800": "h100", "ampere": "a100"}


def settings_of(row):
    """With what follows from the stated values, and Megatron-LM's habits for the rest."""
    places = [row, row.get("inferred") or {}, row.get("extra") or {}]
    run = {key: next((each[key] for each in places if each.get(key) is not None), None) for key in SETTINGS}
    run["cp"], run["system"] = run["cp"] or 1, (run["system"] or "").lower()
    if not run["gpus"] and all(run[axis] for axis in ("tp", "pp", "dp")):
        run["gpus"] = run["tp"] * run["pp"] * run["dp"] * run["cp"]
    if lacking := [key for key in ("gpus", "layers", "hidden", "seq", "global_batch") if not run[key]]:
        raise PlaitError(f"it has no {' or '.join(lacking)}")
    run["heads"] = run["heads"] or max(1, run["hidden"] // HEAD_WIDTH)
    return run


def cluster_of(run):
    name = (run["gpu"] or "").lower()
    for other, known in ALIASES.items():
        name = name.replace(other, known)
    by_rate = [gpu for gpu in GPUS.values() if abs(gpu.flops / 1e12 - (run["peak_tflops"] or 0)) < 15]
    known = [gpu for each, gpu in GPUS.items() if each in name] or by_rate
    if not known:
        raise PlaitError(f"its GPU, {run['gpu']}, is not one of {', '.join(GPUS)}")
    return Cluster.of(known[0].with_kernels("megatron"), run["gpus"], run["gpus_per_node"] or 8)


def sizes_of(run, layers):
    fused = run["flash_attention"]
    if fused is None:
        fused = cluster_of(run).gpu.flops > GPUS["a100"].flops or run["seq"] > LONGEST_UNFUSED
    width, gated = run["hidden"], bool(run["gated_mlp"])
    vocabulary = 0 if run["kind"] == "layer" else run["vocab"] or 0
    backbone = transformer_size(
        layers,
        width,
        run["ffn"] or 4 * width,
        run["heads"],
        run["kv_heads"],
        gated=gated,
        vocabulary=vocabulary,
    )
    # Under context parallelism a rank has a share of the tokens, and each still attends to all.
    attending = backbone.attention_width * run["cp"]
    sizes = {BACKBONE: replace(backbone, causal=True, tied=not gated, attention_width=attending)}
    if encoder := run["encoder"]:
        ffn, heads = encoder.get("ffn") or 4 * encoder["hidden"], encoder.get("heads") or 16
        sizes[VISION] = transformer_size(encoder["layers"], encoder["hidden"], ffn, heads)
        sizes[projector_of(VISION)] = PartSize(encoder["hidden"] * width, encoder["hidden"] * width)
    return {name: replace(size, fused_attention=fused) for name, size in sizes.items()}


def batch_of(run):
    """A sample's image takes one of its tokens, since no row says how many."""
    tokens, encoder = run["seq"] // run["cp"], run["encoder"]
    items = (
        [(encoder.get("tokens_per_sample") or run["encoder_tokens_per_sample"] or run["seq"], 1)]
        if encoder
        else []
    )
    sample = SampleShape(tokens - len(items), tokens, {VISION: items})
    return BatchShape.of([sample] * run["global_batch"] * run["cp"])


def chunks_of(run, pp):
    """An interleaved run that does not say has the fewest that divide its layers."""
    if pp == 1 or run["virtual_stages"] or "interleaved" not in (run["schedule"] or ""):
        return run["virtual_stages"] or 1 if pp > 1 else 1
    return next((each for each in range(2, run["layers"] // pp + 1) if run["layers"] % (pp * each) == 0), 1)


def recipe_of(run, tp, pp):
    system, encoder = run["system"], run["encoder"]
    backbone = {
        "tp": tp,
        "pp": pp,
        "virtual_stages": chunks_of(run, pp),
        "recompute": run["recompute"] or "none",
        "sequence_parallel": run["sequence_parallel"] is not False,
        "sharding": "full" if "fsdp" in system else "optimizer",
    }
    # Of plait's orders, only auto's puts weight gradients off as the zero-bubble ones do.
    splits = (run["schedule"] or "").startswith("zb")
    parallel = {
        "strategy": "optimus" if system == "optimus" else "auto" if splits else "monolithic",
        "microbatch_tokens": (run["micro_batch"] or 1) * run["seq"] // run["cp"],
        "layout": {BACKBONE: backbone},
        "schedule": {"stage_split": "cost" if "balanced" in system else "even", "overlap": False},
    }
    model = {"pretrained": "unused", "freeze": [VISION] if encoder and encoder.get("frozen") else []}
    return load_recipe({"model": model, "data": {"shapes": "."}, "output": ".", "parallel": parallel})


def with_thin_ends(plan):
    """Takes a block's cost off the first stage, and off the last."""
    stages = list(plan.backbone.stages)
    share = -1 / len(stages[1].blocks)
    forward, backward, matmuls = (
        getattr(stages[1], cost) * share for cost in ("forward", "backward", "matmuls")
    )
    for at in (0, -1):
        end = stages[at]
        stages[at] = replace(
            end,
            forward=end.forward + forward,
            backward=end.backward + backward,
            matmuls=end.matmuls + matmuls,
        )
    return replace(plan, phases={**plan.phases, BACKBONE: replace(plan.backbone, stages=tuple(stages))})


def simulated(run, tp, pp):
    """Whether it overflows the memory, and its seconds."""
    cluster, batch, stages = cluster_of(run), batch_of(run), pp * chunks_of(run, pp)
    # Where that divides evenly, Megatron-LM counts the embedding and the head as a layer each.
    thin = stages > 2 and (run["layers"] + 2) % stages == 0 and not run["encoder"]
    sizes, (_, recipe) = sizes_of(run, run["layers"] + 2 * thin), fit_to(cluster, recipe_of(run, tp, pp))
    plan = make_plan(fill_in(recipe, sizes, cluster), sizes, cluster, batch)
    timeline, peak, _ = play_step(batch, with_thin_ends(plan) if thin else plan, cluster, ranks=1)
    if run["kind"] == "layer":
        return False, max(span.end for span in timeline.computing[0] if isinstance(span.action, Backward))
    return peak > cluster.gpu.memory, timeline.seconds


def predict_row(row):
    """Where a row leaves its layout open, the quickest that fits."""
    run = settings_of(row)
    widths = [1] if "fsdp" in run["system"] else [1, 2, 4, 8]
    depths = range(1, run["layers"] + 1) if run["dp"] else widths
    layouts = [
        (tp, pp)
        for tp, pp in product([run["tp"]] if run["tp"] else widths, [run["pp"]] if run["pp"] else depths)
        if run["gpus"] % (tp * pp) == run["heads"] % tp == 0 and pp * chunks_of(run, pp) <= run["layers"] + 2
    ]
    # A row's degrees need not multiply to its GPUs exactly.
    stated = [(tp, pp) for tp, pp in layouts if tp * pp * (run["dp"] or 0) * run["cp"] == run["gpus"]]
    if not layouts:
        raise PlaitError("no layout agrees with its degrees")
    return min(simulated(run, *layout) for layout in stated or layouts)[1]


def predictions(rows):
    """A row that cannot be run is named, and the rest go on."""
    for row in rows:
        try:
            yield row, predict_row(row)
        except PlaitError as error:
            print(f"{row['id']} is left out: {error}", file=sys.stderr)


def measured_seconds(row):
    extra = row.get("extra") or {}
    return (extra["forward_ms"] + extra["backward_ms"]) / 1e3 if row["kind"] == "layer" else row["step_s"]


def show(predicted):
    errors = {}
    print("| row | published s | simulated s | error |\n|---|---|---|---|")
    for row, seconds in predicted:
        if published := measured_seconds(row):
            error = seconds / published - 1
            group = row["id"].split("-")[0], "a layer" if row["kind"] == "layer" else row["system"]
            errors.setdefault(group, []).append(abs(error))
            print(f"| {row['id']} | {published:.4g} | {seconds:.4g} | {error:+.1%} |", flush=True)
        else:
            print(f"| {row['id']} | | {seconds:.4g} | |", flush=True)
    print("\n| paper | system | rows | median error | worst |\n|---|---|---|---|---|")
    for group, found in errors.items():
        print(f"| {' | '.join(group)} | {len(found)} | {median(found):.1%} | {max(found):.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON with `rows`, each a published run")
    parser.add_argument("--json", action="store_true", help="a line for each row, with its id and step_s")
    options = parser.parse_args()
    rows = [row for row in json.loads(options.file.read_text())["rows"] if row["kind"] in RERUNNABLE]
    if options.json:
        for row, seconds in predictions(rows):
            print(json.dumps({"id": row["id"], "step_s": seconds}), flush=True)
    else:
        show(predictions(rows))


if __name__ == "__main__":
    main()
