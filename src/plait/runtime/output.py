"""The files that a run leaves in its output folder."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError

from plait.core.errors import PlaitError
from plait.data.samples import Rejection
from plait.recipe import dump_recipe
from plait.runtime.events import Event, Started, Stepped

_RECIPE_HEADER = "# Written by plait, with every default and choice filled in. It replays this run.\n"


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = folder / "model"
        self.metrics = folder / "metrics.jsonl"
        self.rejected = folder / "rejected.jsonl"
        self.recipe = folder / "recipe.yaml"
        self.files = (self.model, self.metrics, self.rejected, self.recipe)
        self.partial = folder / ".model.partial"
        self.replaced = folder / "replaced-run"

    def check_free(self, origins: Iterable[str], restart: bool) -> None:
        """Refuse to overwrite a finished run unasked, or ever to overwrite what plait did not write."""
        with self.writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            ours = self.recipe.is_file() and self.recipe.read_bytes().startswith(
                _RECIPE_HEADER.strip().encode()
            )
            for path in self.files:
                if path.exists() and not ours:
                    raise PlaitError(
                        f"output: {path} exists, and is not from a plait run; choose another folder"
                    )
        if any(Path(origin).resolve().is_relative_to(self.model.resolve()) for origin in origins):
            raise PlaitError(
                f"output: {self.folder} holds the model that this run starts from; choose another folder"
            )
        if self.model.exists() and not restart:
            raise PlaitError(
                f"output: {self.folder} holds a finished run; "
                "choose another folder, or pass --restart to replace it"
            )

    def record(self, event: Event) -> None:
        with self.writing():
            match event:
                case Started():
                    self._set_finished_run_aside()
                    self.recipe.write_text(_RECIPE_HEADER + dump_recipe(event.recipe), encoding="utf-8")
                    self.metrics.write_text("")
                    self.rejected.write_text("")
                case Stepped():
                    validation = asdict(event.validation) if event.validation else {}
                    _append(self.metrics, asdict(event.metrics) | validation)
                case Rejection():
                    _append(self.rejected, asdict(event))

    def begin_model(self) -> Path:
        """An empty folder, which `publish_model` makes the model once it is whole."""
        with self.writing():
            self.discard_model()
            self.partial.mkdir()
        return self.partial

    def discard_model(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)

    def publish_model(self) -> None:
        with self.writing():
            self.partial.rename(self.model)
            shutil.rmtree(self.replaced, ignore_errors=True)

    def _set_finished_run_aside(self) -> None:
        """It is kept, with its records, until the new model is whole."""
        if self.model.exists():
            shutil.rmtree(self.replaced, ignore_errors=True)
            self.replaced.mkdir()
            for path in filter(Path.exists, self.files):
                path.rename(self.replaced / path.name)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise PlaitError(
                f"output: cannot write to {self.folder} ({error}); choose a writable folder with room"
            ) from error


def _append(path: Path, record: dict[str, object]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
