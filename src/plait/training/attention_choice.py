"""Chooses the kernel for each kind of attention that a model has, by a trial on the device."""

import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

from plait.core.errors import PlaitError
from plait.core.parts import phase_of
from plait.data.cache import cache_path, writing
from plait.devices import describe
from plait.distributed import hardware
from plait.distributed.events import AttentionChosen, Listener
from plait.distributed.world import World
from plait.kernels.attention import table, trial
from plait.kernels.attention.base import NOT_INSTALLED, Heads, Kernel
from plait.kernels.attention.flash import Flash3
from plait.kernels.attention.packed import find_heads
from plait.kernels.attention.per_sample import Efficient, Plain
from plait.kernels.attention.trial import Case, Verdict
from plait.models.interface import ModelSource
from plait.recipe import Recipe

# Short and long ones, since a kernel may treat them differently.
CHECKED = ((1, 5, 130, 64, 700), (37, 1, 1500, 3001))
# Passes of images and, if causal, of conversations. There are several, so that launches overlap as in a step.
# Their samples are long enough on average that cuDNN does not hand them to FlashAttention-2.
TIMED = {False: ((1100, 4100, 1650, 2500, 1300, 3300),) * 4, True: ((700, 300, 2900, 1750, 450),) * 4}
_TIMEOUT_S = 180.0
# Another kernel must save this share of the first contender's time, so that noise does not decide.
_MARGIN = 0.05
_NO_FA3 = (
    "FlashAttention-3 is not installed. It is made for this GPU, "
    "and docs/reference/attention.md says how to get it."
)


def choose_attention(recipe: Recipe, source: ModelSource, world: World, tell: Listener) -> dict[str, str]:
    """Returns the kernel that most blocks use, for each phase that has packed attention on a GPU.

    Every rank must call this, once the precision is known. All then use the same kernels.
    """
    asked, device = recipe.parallel.attention, describe(world.device)
    table.CHOSEN.clear()
    if not device.is_gpu:
        if asked != "auto":
            raise PlaitError(f"parallel.attention is {asked}, which needs a GPU; set it to auto")
        return {}
    dtype = hardware.DTYPES[recipe.train.precision]
    world.watchdog.doing("chooses its attention kernels", untimed=True)
    by_phase = world.from_rank0(lambda: heads_by_phase(source, recipe.model.frozen))
    # Modules of one kind get one kernel.
    kinds = {heads.kind(dtype): heads for found in by_phase.values() for heads in found}
    kernels = {each.name: each for each in (*table.CONTENDERS, Efficient(), Plain())}
    own = {
        (name, heads): reason
        for name, kernel in kernels.items()
        for kind, heads in kinds.items()
        if (reason := kernel.refusal(kind, device))
    }
    # A kernel that any rank lacks is used by none.
    refusals = {key: reason for each in world.gather_nonempty(own) for key, reason in each.items()}
    chooser = _Chooser(kernels, refusals, dtype, world.device)
    names, remarks = world.from_rank0(lambda: chooser.choose(list(kinds.values()), asked))

    for kind, heads in kinds.items():
        table.CHOSEN[kind] = kernels[names[heads]]
    for kind in kinds:
        # Tensor parallelism may leave a rank with as many KV heads as query heads.
        table.CHOSEN.setdefault(kind._replace(grouped=False), table.CHOSEN[kind])
    notes = [
        f"Attention in the {phase} phase, {_in_words(heads)}: {remarks[kinds[heads.kind(dtype)]]}"
        for phase, found in by_phase.items()
        for heads in found
    ]
    if asked == "auto" and NOT_INSTALLED in {refusals.get((Flash3.name, each)) for each in kinds.values()}:
        notes.append(_NO_FA3)
    tell(AttentionChosen(notes))
    return {phase: table.CHOSEN[found[0].kind(dtype)].name for phase, found in by_phase.items()}


def heads_by_phase(source: ModelSource, frozen: Sequence[str]) -> dict[str, list[Heads]]:
    """The kinds of attention in each phase, commonest first."""
    counts: dict[str, Counter[Heads]] = {}
    for name, part in source.split(source.lazy_model().module).parts.items():
        if found := find_heads(part.modules, source.sizes[name], training=name not in frozen):
            counts.setdefault(phase_of(name), Counter()).update(found)
    return {phase: [heads for heads, _ in each.most_common()] for phase, each in counts.items()}


def _in_words(heads: Heads) -> str:
    window = "" if heads.window is None else f", window {heads.window}"
    return f"heads of {heads.width}{window}{', dropout' if heads.dropout else ''}"


@dataclass
class _Chooser:
    kernels: Mapping[str, Kernel]
    refusals: Mapping[tuple[str, Heads], str]
    dtype: torch.dtype
    device: torch.device
    verdicts: dict[Heads, dict[str, Verdict]] = field(default_factory=dict)

    def choose(self, modules: Sequence[Heads], asked: str) -> tuple[dict[Heads, str], dict[Heads, str]]:
        """Returns the kernel for each kind of attention, and a remark with the trials' results."""
        contenders = [each.name for each in table.CONTENDERS]
        self.verdicts = {heads: {} for heads in modules}
        for name in contenders if asked == "auto" else [asked]:
            self._try(name, modules)
        if asked != "auto":
            self._insist(asked, modules)
        for name in (contenders[0], Efficient.name):
            self._try(name, [heads for heads in modules if not self._passed(heads)])
        names = {}
        for heads in modules:
            seconds = self._passed(heads)
            if contenders[0] in seconds:
                seconds[contenders[0]] *= 1 - _MARGIN
            names[heads] = min(seconds, key=seconds.__getitem__, default=Plain.name)
        return names, {heads: self._remark(heads, name) for heads, name in names.items()}

    def _insist(self, name: str, modules: Sequence[Heads]) -> None:
        """Checks that the requested kernel supports some of the model's attention, and passes all trials."""
        faults = [each[name].fault(self.dtype) for each in self.verdicts.values() if name in each]
        reasons = faults or [self.refusals[name, heads] for heads in modules]
        if reason := next(filter(None, reasons), None):
            raise PlaitError(f"parallel.attention is {name}, but that kernel {reason}; set it to auto")

    def _passed(self, heads: Heads) -> dict[str, float]:
        tried = self.verdicts[heads]
        return {name: each.seconds for name, each in tried.items() if not each.fault(self.dtype)}

    def _remark(self, heads: Heads, chosen: str) -> str:
        results = "; ".join(
            f"{name} " + (each.fault(self.dtype) or f"{each.seconds * 1000:.1f} ms")
            for name, each in self.verdicts[heads].items()
        )
        return f"{chosen} ({results})" if results else chosen

    def _try(self, name: str, modules: Sequence[Heads]) -> None:
        kernel, untried = self.kernels[name], {}
        for heads in modules:
            if (name, heads) in self.refusals or name in self.verdicts[heads]:
                continue
            case = Case(heads, self.dtype, CHECKED, TIMED[heads.causal])
            file = self._file(kernel, case)
            try:
                error, seconds = map(float, json.loads(file.read_bytes()))
                self.verdicts[heads][name] = Verdict(error, seconds)
            except (OSError, ValueError, TypeError):
                untried[file] = case
        found = trial.try_apart(kernel, list(untried.values()), self.device, _TIMEOUT_S)
        for (file, case), verdict in zip(untried.items(), found, strict=True):
            self.verdicts[case.heads][name] = verdict
            # A failure may pass, as when memory was short or a C compiler was missing.
            if not verdict.failure:
                with suppress(OSError), writing(file) as stream:
                    stream.write(json.dumps([verdict.error, verdict.seconds]).encode())

    def _file(self, kernel: Kernel, case: Case) -> Path:
        libraries = torch.__version__, kernel.version(), _own_version()
        return cache_path("attention", describe(self.device).name, libraries, kernel.name, case)


@cache
def _own_version() -> int:
    return zlib.crc32(
        b"".join(file.read_bytes() for file in sorted(Path(table.__file__).parent.glob("*.py")))
    )
