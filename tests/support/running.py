"""A small run of `plait train` in processes of its own, for what is done to it from outside."""

import io
import json
import string
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from tests.support.models.random_smolvlm import save_random_model
from tests.support.processes import forks

SHARDS, ROWS_PER_SHARD, BATCH = 10, 4, 4
# A part's layout that leaves the planner no choice.
WHOLE = {"recompute": "none", "sharding": "optimizer"}
# A sentence's length is log-normal, and each word is one token.
SIGMA, MOST_WORDS = 1.0, 1024

WORDS = ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=4), 24_000)]


def sentence(rng: np.random.Generator, words: list[str], median: int) -> str:
    length = int(np.clip(rng.lognormal(np.log(median), SIGMA), 1, MOST_WORDS))
    return " ".join(words[index] for index in rng.integers(len(words), size=length))


def prepare(folder: Path, steps: int, width: int = 32, rows_per_shard: int = ROWS_PER_SHARD) -> Path:
    """A model, WebDataset shards of varying rows, and their recipe."""
    block = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    block["num_attention_heads"] = 4
    save_random_model(
        folder / "model",
        words=WORDS[:200],
        text={**block, "num_key_value_heads": 2},
        vision={**block, "image_size": 16, "patch_size": 4},
        merge=2,
        image_processor={"size": {"longest_edge": 48}},
    )
    rng = np.random.default_rng(0)
    (folder / "shards").mkdir()
    for shard in range(SHARDS):
        with tarfile.open(folder / "shards" / f"{shard:02}.tar", "w") as archive:
            for row in range(rows_per_shard):
                pixels, picture = (
                    rng.integers(256, size=(*rng.integers(12, 60, 2), 3), dtype=np.uint8),
                    io.BytesIO(),
                )
                Image.fromarray(pixels).save(picture, "png")
                text = sentence(rng, WORDS[:200], 24).encode()
                for ending, content in (("png", picture.getvalue()), ("txt", text)):
                    member = tarfile.TarInfo(f"{shard}-{row}.{ending}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    recipe = {
        "model": {"pretrained": "model"},
        "data": {"path": "shards", "workers": 2},
        "train": {"steps": steps, "global_batch": BATCH, "lr": 1e-3, "precision": "fp32"},
        "parallel": {
            "device_type": "cpu",
            "strategy": "orchmllm",
            "microbatch_tokens": 512,
            "layout": dict.fromkeys(("vision", "backbone"), WHOLE),
        },
        "checkpoint": {"every": 2},
        "output": "run",
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return folder / "recipe.json"


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def saved_steps(output: Path) -> list[int]:
    return sorted(int(path.name.removeprefix("step-")) for path in output.glob("checkpoints/step-*"))


class Running:
    """Leaving it ends every process that it has seen the command start."""

    def __init__(self, command: Sequence[object], *, fresh: bool = True, **environment: str) -> None:
        self._files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        self.family: set[psutil.Process] = set()
        # A session of its own lets a test signal all its processes, as a terminal does.
        own_session = {"stdin": subprocess.DEVNULL, "start_new_session": True} if fresh else {}
        self._started = forks.popen(
            command,
            env=forks.ENVIRONMENT | environment,
            fresh=fresh,
            stdout=self._files[0],
            stderr=self._files[1],
            **own_session,
        )
        self.process = psutil.Process(self._started.pid)

    @classmethod
    def train(cls, recipe: Path, *keys: object, fresh: bool = True, **environment: str) -> "Running":
        return cls([sys.executable, "-m", "plait", "train", recipe, *keys], fresh=fresh, **environment)

    def __enter__(self) -> "Running":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        for file in self._files:
            file.close()

    @property
    def said(self) -> str:
        return Path(self._files[0].name).read_text()

    @property
    def errors(self) -> str:
        return Path(self._files[1].name).read_text()

    @property
    def ranks(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return sorted(self.process.children(), key=lambda each: each.pid)
        return []

    def until(self, condition: Callable[[], object], seconds: float = 180, pause: float = 0.02) -> bool:
        """False if the command ends first."""
        deadline = time.monotonic() + seconds
        while not condition():
            if self._started.poll() is not None:
                return bool(condition())
            if time.monotonic() > deadline:
                raise TimeoutError(f"still running after {seconds} s:\n{self.said}\n{self.errors}")
            time.sleep(pause)
        if pause > 0.01:  # Otherwise the moment would have passed.
            self.note_family()
        return True

    def note_family(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.family.update(self.process.children(recursive=True))

    def end(self, seconds: float = 180) -> int:
        """Its status, once none of its processes is left."""
        deadline = time.monotonic() + seconds
        while self._started.poll() is None or any(map(alive, self.family)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"still running after {seconds} s:\n{self.said}\n{self.errors}")
            self.note_family()
            time.sleep(0.1)
        return self._started.returncode

    def kill(self) -> None:
        self.note_family()
        for each in (self.process, *self.family):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        self._started.wait()
