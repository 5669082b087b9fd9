"""A run's checkpoints. They enter and leave `checkpoints/` by a rename, so it holds whole ones only."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from plait.core.durable import publish
from plait.core.errors import PlaitError

_NAME = re.compile(r"step-([0-9]{8,})")


class CheckpointFolders:
    def __init__(self, whole: Path, scratch: Path, damaged: Path, discard: Callable[[Path], None]) -> None:
        self.whole, self.scratch, self.damaged, self.discard = whole, scratch, damaged, discard

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        try:
            names = [path.name for path in self.whole.iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            names = []
        except OSError as error:
            raise PlaitError(
                f"cannot read {self.whole} ({error.strerror}); fix that, and try again"
            ) from None
        return _steps_among(names)

    def interrupted(self) -> int | None:
        """The step of a save that was cut short."""
        begun = _steps_among(path.name for path in self.scratch.glob("step-*"))
        return begun[0] if begun and begun[0] > max(self.steps(), default=0) else None

    def of(self, step: int) -> Path:
        return self.whole / f"step-{step:08}"

    def partial(self, step: int) -> Path:
        return self.scratch / self.of(step).name

    def publish(self, step: int, keep: int | None) -> None:
        self.whole.mkdir(exist_ok=True)
        publish(self.partial(step), self.of(step))
        for old in self.steps()[keep:] if keep else ():
            self.discard(self.of(old))

    def set_aside_after(self, step: int) -> None:
        """Moves later checkpoints away. A run that resumes from this step has found them damaged."""
        for later in (each for each in self.steps() if each > step):
            self.damaged.mkdir(exist_ok=True)
            target = self.damaged / self.of(later).name
            self.discard(target)
            self.of(later).rename(target)


def _steps_among(names: Iterable[str]) -> list[int]:
    return sorted((int(found[1]) for found in map(_NAME.fullmatch, names) if found), reverse=True)
