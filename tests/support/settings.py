"""The settings in which strategies are simulated: the three papers', and an everyday one."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from plait.core.shapes import SampleShape
from plait.cost.cluster import named_cluster
from plait.data.shapes_file import read_shapes
from plait.planner.search.best_first import Search
from plait.planner.workload import Workload
from plait.recipe import load_recipe
from plait.reporting.subject import sizes_of

STRATEGIES = ("monolithic", "disttrain", "orchmllm", "optimus", "auto")
WORKLOADS_HELP = "a folder with paint, omni, native and documents as .jsonl.gz; by default, seeded shapes"


def llama(layers, hidden, ffn, heads=None, kv_heads=8):
    return {
        "layers": layers,
        "hidden": hidden,
        "ffn": ffn,
        "heads": heads,
        "kv_heads": kv_heads,
        "vocab": 128_256,
    }


def encoder(layers, hidden, ffn):
    return {"layers": layers, "hidden": hidden, "ffn": ffn}


@dataclass(frozen=True)
class Setting:
    backbone: dict
    vision: dict | None
    cluster: str
    batch: int
    data: str
    audio: dict | None = None
    draws: bool = False
    freeze: list = field(default_factory=list)
    kernels: str = "megatron"
    """As in the papers."""

    def recipe(self, keys=""):
        """`keys` are overrides under `parallel`."""
        model = {
            "backbone": self.backbone,
            "encoders": {"vision": self.vision, "audio": self.audio},
            "generators": {"image": {"like": "stable-diffusion-2"} if self.draws else None},
            "freeze": self.freeze,
            # The papers freeze a backbone whole.
            "train_new": [],
        }
        settings = {
            "model": model,
            "data": {"shapes": "."},
            "train": {"global_batch": self.batch},
            "output": ".",
        }
        return load_recipe(settings, [f"parallel.{key}" for key in keys.split()])

    def problem(self, folder, keys=""):
        """The arguments of a search."""
        recipe = self.recipe(keys)
        return (
            recipe,
            sizes_of(recipe.model),
            named_cluster(self.cluster).with_kernels(self.kernels),
            workload_of(folder, self.data, self.batch),
        )


_EVERYDAY = llama(32, 4096, 14336, 32), encoder(27, 1152, 4304), "h100:64", 512
_GPT = {"layers": 96, "hidden": 12288, "ffn": 49152, "heads": 96, "gated_mlp": False, "vocab": 51_200}
SETTINGS = {
    "DistTrain 72B": Setting(
        llama(80, 8192, 28672, 64), encoder(32, 1280, 5120), "a800:1296", 15_360, "paint", draws=True
    ),
    "OrchMLLM 84B": Setting(
        llama(80, 8192, 29568, 64),
        encoder(45, 3200, 12800),
        "h100:2560",
        61_440,
        "omni",
        encoder(48, 3072, 12288),
    ),
    "Optimus 197B": Setting(_GPT, encoder(48, 6144, 24576), "h100:3072", 1536, "one image"),
    "Everyday 8B, native": Setting(*_EVERYDAY, "native"),
    "Everyday 8B, documents": Setting(*_EVERYDAY, "documents"),
}


def best_plan(setting, folder, keys=""):
    """Its prediction, or None where nothing fits."""
    trials = Search(*setting.problem(folder, keys)).run()
    return trials[0].prediction if trials and trials[0].fits else None


def on_all_cores(function, cases, folder):
    """Its result for each case's arguments and the folder, in order."""
    with ProcessPoolExecutor() as pool:
        for future in [pool.submit(function, *case, folder) for case in cases]:
            yield future.result()


@cache
def workload_of(folder, name, batch):
    return Workload.of(shapes_of(folder, name), batch)


@cache
def shapes_of(folder, name):
    if name == "one image":
        return [SampleShape(1536, 1536, {"vision": [(2048, 512)]})]
    if name.startswith("text "):
        tokens, supervised = map(int, name.split()[1:])
        return [SampleShape(tokens, supervised)]
    return read_shapes(folder / f"{name}.jsonl.gz") if folder else seeded_shapes(16_384, name)


def seeded_shapes(count, name="native"):
    """Pictures, and in `omni` speech too, and in `paint` drawing."""
    rng = np.random.default_rng(0)

    def sample():
        sides = np.clip(rng.lognormal(6, 0.7, rng.choice([0, 1, 1, 2])), 256, 2048).astype(int).tolist()
        text = int(np.clip(rng.lognormal(5.5, 0.8), 16, 4000))
        items = {
            "vision": [(1024, 256)] * (sum(sides) // 256)
            if name == "documents"
            else [(4 * rows, rows) for rows in sides]
        }
        if name == "omni" and rng.random() < 0.25:
            items["audio"] = [(2 * (rows := int(rng.integers(50, 750))), rows)]
        if name == "paint" and rng.random() < 0.4:
            items["image_generator"] = [(4096, 64)]
        return SampleShape(text, text // 2, items)

    return [sample() for _ in range(count)]
