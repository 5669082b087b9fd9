"""Every strategy with its best plan, simulated in each setting, beside the backbone on uniform text."""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

from plait.planner.prediction import predict
from plait.reporting.plans import describe
from tests.support.settings import SETTINGS, STRATEGIES, WORKLOADS_HELP, best_plan, on_all_cores, workload_of

# Four times what the search plays.
PLAYED_RANKS = 256
COLOURS = dict(zip(STRATEGIES, ("#999999", "#e69f00", "#56b4e9", "#009e73", "#d55e00"), strict=True))


def on_uniform_text(setting, folder):
    """Samples of the data's mean length, with as many supervised tokens."""
    batch = workload_of(folder, setting.data, setting.batch).batches[0]
    data = f"text {round(batch.tokens.mean())} {round(batch.supervised.mean())}"
    return replace(setting, vision=None, audio=None, draws=False, data=data)


class Result(NamedTuple):
    mfu: float = 0.0
    idle: float = 0.0


def simulate_best(name, strategy, folder):
    setting, keys, began = SETTINGS[name], f"strategy={strategy}", time.process_time()
    if strategy == "text":
        setting, keys = on_uniform_text(setting, folder), ""
    best = best_plan(setting, folder, keys)
    heading = f"{name}, {strategy} (found in {time.process_time() - began:.0f} s)"
    if not best:
        print(f"{heading}: does not fit", flush=True)
        return Result()
    _, sizes, cluster, workload = setting.problem(folder)
    best = predict(best.recipe, sizes, cluster, workload.batches, PLAYED_RANKS)
    parallel = best.recipe.parallel
    plan = describe(parallel.strategy, best.layouts, parallel.microbatch_tokens)
    waits = ", ".join(f"{cause} {share:.1%}" for cause, share in best.idle.items() if share > 0.005)
    print(f"{heading}: {best.step_s:.3f} s, {plan}; {waits}", flush=True)
    return Result(best.mfu, sum(best.idle.values()))


def shortfalls(results):
    """What keeps `auto` from the text's MFU: waiting, or slower kernels and recomputation."""
    lines = ["| setting | `auto` idle | text idle | `auto` ÷ text while computing |", "|---" * 4 + "|"]
    for name, found in results.items():
        auto, text = found["auto"], found["text"]
        ratio = auto.mfu / (1 - auto.idle) / (text.mfu / (1 - text.idle))
        lines.append(f"| {name} | {auto.idle:.1%} | {text.idle:.1%} | {ratio:.0%} |")
    return "\n".join(lines)


def table(results):
    lines = [
        f"| setting | {' | '.join(f'`{each}`' for each in STRATEGIES)} | uniform text | `auto` ÷ text |",
        "|---" * 8 + "|",
    ]
    for name, mfu in results.items():
        plain = mfu["monolithic"]
        cells = [
            f"{mfu[each]:.1%}" + (f" ({mfu[each] / plain:.2f})" if plain and each != "monolithic" else "")
            if mfu[each]
            else "does not fit"
            for each in STRATEGIES
        ]
        lines.append(
            f"| {name} | {' | '.join(cells)} | {mfu['text']:.1%} | {mfu['auto'] / mfu['text']:.0%} |"
        )
    return "\n".join(lines)


def chart(results):
    """Bars by setting, with uniform text as a line across each group."""
    group, bar, base, scale = 170, 28, 250, 300
    width = group * len(results) + 20
    shapes = [f'<rect width="{width}" height="310" fill="white"/>']

    def box(x, y, across, down, colour):
        shapes.append(f'<rect x="{x}" y="{y:.0f}" width="{across}" height="{down:.0f}" fill="{colour}"/>')

    def label(x, y, text, anchor="middle"):
        shapes.append(f'<text x="{x}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>')

    label(20, 20, "Simulated MFU, in percent. The dashed line is the same backbone on uniform text.", "start")
    for at, (name, mfu) in enumerate(results.items()):
        left, line = 25 + at * group, base - scale * mfu["text"]
        for place, strategy in enumerate(STRATEGIES):
            x, height = left + place * bar, scale * mfu[strategy]
            box(x, base - height, bar - 3, height, COLOURS[strategy])
            label(x + 12, base - 6, f"{100 * mfu[strategy]:.0f}" if mfu[strategy] else "-")
        shapes.append(f'<path d="M{left} {line:.0f}h{5 * bar}" stroke="black" stroke-dasharray="4 3"/>')
        label(left + 70, base + 16, name)
    for place, strategy in enumerate(STRATEGIES):
        box(25 + 110 * place, 285, 12, 12, COLOURS[strategy])
        label(42 + 110 * place, 296, strategy, "start")
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} 310" style="font: 12px sans-serif">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="?", type=Path, help=WORKLOADS_HELP)
    parser.add_argument("--only", default="", help="a part of the names of the settings to run")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    cases = [(name, way) for name in SETTINGS if options.only in name for way in (*STRATEGIES, "text")]
    results, mfus = defaultdict(dict), defaultdict(dict)
    for (name, way), found in zip(cases, on_all_cores(simulate_best, cases, options.workloads), strict=True):
        results[name][way], mfus[name][way] = found, found.mfu
    print(f"\nMFU, and in brackets the speed over monolithic's:\n\n{table(mfus)}\n\n{shortfalls(results)}")
    if options.chart:
        options.chart.write_text(chart(mfus), encoding="utf-8")


if __name__ == "__main__":
    main()
