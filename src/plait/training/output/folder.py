"""The files that a run leaves in its output folder."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import takewhile
from os.path import lexists
from pathlib import Path
from typing import Any
from uuid import uuid4

from safetensors import SafetensorError

from plait.checkpoint.folders import CheckpointFolders
from plait.checkpoint.manifest import MANIFEST, Progress
from plait.core.durable import publish, replace_text, sync
from plait.core.errors import PlaitError
from plait.data.samples import Rejection
from plait.distributed.events import Event, Stepped, Validated
from plait.recipe import Recipe, dump_recipe
from plait.recipe.entries import from_file
from plait.recipe.legacy_defaults import with_legacy_defaults
from plait.training.output import own_files

_RECIPE_HEADER = "# Written by plait, with every default and choice filled in. It replays this run.\n"


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = folder / "model"
        self.metrics = folder / "metrics.jsonl"
        self.rejected = folder / "rejected.jsonl"
        self.recipe = folder / "recipe.yaml"
        self.adapter, self.base = folder / "adapter", folder / "base"
        self.results = (self.model, self.adapter, self.base)
        self.trace = folder / "trace.json"
        self.flight_records, self.profiles = folder / "flight-recorder", folder / "profiler"
        self.inventory = folder / own_files.INVENTORY
        self.finished = folder / ".plait-finished.json"
        """A copy of the last checkpoint's manifest."""
        self.logs = (self.metrics, self.rejected, self.trace, self.recipe, self.inventory, self.finished)
        self.files = (*self.results, *self.logs)
        self.scratch = folder / ".plait-partial"
        self.checkpoints = CheckpointFolders(
            folder / "checkpoints", self.scratch, folder / "damaged-checkpoints", self._discard
        )
        self.replaced = folder / "replaced-run"
        self.attempts = folder / ".plait-attempts.json"
        self.kept: list[Path] = []
        """The folders into which the user's files have been moved out of the way."""

    @property
    def has_model(self) -> bool:
        return (self.model / "config.json").exists()

    @property
    def has_result(self) -> bool:
        """Whether a model or an adapter is here. A user may keep only the adapter."""
        return self.has_model or (self.adapter / "adapter_model.safetensors").exists()

    def check_usable(self, recipe: Recipe) -> None:
        """Refuses an output that would overwrite what plait did not write, or what the run reads."""
        self._check_apart_from_inputs(recipe)
        with self.writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            saved = [self.checkpoints.of(step) for step in self.checkpoints.steps()]
            foreign = [*self.files, *(folder for folder in saved if not (folder / MANIFEST).exists())]
            foreign += [] if _is_ours(self.replaced / self.recipe.name) else [self.replaced]
            foreign += [*self.flight_records.glob("rank_*"), *self.profiles.glob("rank-*.json")]
            if not _is_ours(self.recipe) and (path := next(filter(lexists, foreign), None)):
                raise PlaitError(f"output: {path} exists, and is not from a plait run; choose another folder")
            whole = self.checkpoints.whole
            if whole.exists() and whole.stat().st_dev != self.folder.stat().st_dev:
                raise PlaitError(
                    f"output: {whole} is on another file system, where no rename can publish a checkpoint; "
                    "put the whole output there"
                )

    def _check_apart_from_inputs(self, recipe: Recipe) -> None:
        def is_replaceable(path: Path) -> bool:
            places = (*self.files, self.checkpoints.whole, self.replaced)
            return any(path.resolve().is_relative_to(each.resolve()) for each in places)

        if any(is_replaceable(Path(origin)) for origin in recipe.model.origins):
            raise PlaitError(
                f"output: {self.folder} holds the model that this run starts from; choose another folder"
            )
        sources = (*(recipe.data.sources if recipe.data.path else ()), *recipe.data.validation_sources)
        for read in (recipe.data.shapes, *(each.media_root for each in sources)):
            if isinstance(read, Path) and is_replaceable(read):
                raise PlaitError(f"output: {self.folder} would replace {read}; choose another folder")
        for data in (each.path.resolve() for each in sources if isinstance(each.path, Path)):
            root = Path(*takewhile(lambda name: name != "**", data.parts))
            is_matched = any(each.resolve().match(str(data)) for each in (self.metrics, self.trace))
            if self.folder.resolve().is_relative_to(root) or is_matched or is_replaceable(data):
                raise PlaitError(
                    f"output: {self.folder} overlaps the data {data}, so the run's own files would be taken "
                    "for data; choose a folder outside it"
                )

    def stored_recipe(self) -> dict[str, Any]:
        return with_legacy_defaults(from_file(self.recipe).plain())

    def was_started_by(self, attempts: Iterable[tuple[str, str]]) -> bool:
        """Whether an earlier attempt of the same launch began the run that is here."""
        with suppress(OSError, ValueError, TypeError):
            known = {(launcher, attempt) for launcher, attempt in json.loads(self.attempts.read_bytes())}
            launchers = {launcher for launcher, _ in known}
            return any(each[0] in launchers and each not in known for each in attempts)
        return False

    def begin(
        self, recipe: Recipe, done: Progress | None, attempts: Iterable[tuple[str, str]]
    ) -> list[Rejection]:
        """Starts the logs afresh, or after what a checkpoint has `done`. Returns the rejections on record."""
        step, listed_rows = (done.step, done.listed_rows) if done else (None, None)
        with self.writing():
            if step is None:
                self._set_old_run_aside()
                self.trace.unlink(missing_ok=True)
            else:
                self.checkpoints.set_aside_after(step)
                if self.has_model:
                    self._set_aside(list(filter(Path.exists, (*self.results, self.inventory))))
            metrics = [line for line in read_lines(self.metrics) if step and 0 < line.get("step", 0) <= step]
            keys = Rejection.__annotations__.keys()
            listed_lines = (line for line in read_lines(self.rejected) if step and line.keys() == keys)
            rejected = [Rejection(**line) for line in listed_lines][:listed_rows]
            replace_text(self.recipe, _RECIPE_HEADER + dump_recipe(recipe), self.scratch)
            _replace_lines(self.metrics, metrics, self.scratch)
            _replace_lines(self.rejected, map(asdict, rejected), self.scratch)
            if listed := sorted(attempts):
                replace_text(self.attempts, json.dumps(listed), self.scratch)
        return rejected

    def record(self, event: Event) -> None:
        with self.writing():
            match event:
                case Stepped():
                    parts = (
                        asdict(each) for each in (event.metrics, event.validation, event.skipped) if each
                    )
                    _append(self.metrics, {key: value for each in parts for key, value in each.items()})
                case Validated(step, validation):
                    late = asdict(validation)
                    lines = [
                        {**line, **late} if line["step"] == step else line
                        for line in read_lines(self.metrics)
                    ]
                    _replace_lines(self.metrics, lines, self.scratch)
                case Rejection():
                    _append(self.rejected, asdict(event))

    def sync_logs(self) -> None:
        """Syncs the logs before a checkpoint is published, so that they never end short of it."""
        for path in filter(Path.exists, (self.metrics, self.rejected)):
            sync(path)

    def publish_model(self, partial: Path) -> None:
        """The model comes last, since it marks the run as finished."""
        beside, files = [each for each in (self.adapter, self.base) if (partial / each.name).exists()], {}
        for file in own_files.files_in(partial):
            name = file.relative_to(partial)
            is_beside = self.folder / name.parts[0] in beside
            files[(name if is_beside else self.model.name / name).as_posix()] = file
        for result in self.results:
            self._discard(result)
        replace_text(self.inventory, own_files.inventory_of(files), self.scratch)
        for result in beside:
            publish(partial / result.name, result)
        publish(partial, self.model)
        self._discard(self.replaced)

    def _discard(self, folder: Path) -> None:
        """Files that plait did not write move to `kept-files`. The rest leave by one rename."""
        run = self.replaced if folder == self.replaced else self.folder
        is_run = _is_ours(run / self.recipe.name)
        logs = [each.name for each in self.logs if is_run or each.name.startswith(".plait-")]
        if foreign := own_files.foreign_files(folder, run, logs):
            source = self.folder if foreign == [run] else run
            self.kept.append(own_files.move_beside(foreign, source, self.folder / "kept-files"))
        if folder.exists():
            shutil.rmtree(folder.rename(self.scratch / f"discarded-{uuid4().hex}"), ignore_errors=True)

    def _set_old_run_aside(self) -> None:
        """Keeps the old run until the new model is whole. An unfinished run displaces no finished one."""
        saved = [self.checkpoints.of(step) for step in reversed(self.checkpoints.steps())]
        if self.has_result or (saved and not Output(self.replaced).has_result):
            self._set_aside([*saved, *filter(Path.exists, self.files)])
            return
        for folder in saved:
            self._discard(folder)

    def _set_aside(self, paths: Iterable[Path]) -> None:
        self._discard(self.replaced)
        for path in paths:
            target = self.replaced / path.relative_to(self.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)

    @contextmanager
    def writing(self, what: str = "a file") -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            steps = self.checkpoints.steps()
            remedy = (
                f"make room, and run the command again to resume from step {steps[0]}"
                if steps
                else "choose a writable folder with room"
            )
            raise PlaitError(f"output: cannot write {what} to {self.folder} ({cause}); {remedy}") from error


def _is_ours(recipe: Path) -> bool:
    return recipe.is_file() and recipe.read_bytes().startswith(_RECIPE_HEADER.strip().encode())


def _replace_lines(path: Path, lines: Iterable[Mapping[str, Any]], scratch: Path) -> None:
    replace_text(path, "".join(json.dumps(line) + "\n" for line in lines), scratch)


def read_lines(path: Path) -> Iterator[Mapping[str, Any]]:
    """Yields the records of a JSONL file, skipping a line that a crash has torn."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                if isinstance(record := json.loads(line), dict):
                    yield record


def _append(path: Path, record: dict[str, object]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
