"""`checkpoint.json`: all of a checkpoint but its tensors. Every later version must read these fields."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from plait.core.errors import PlaitError, cause_of
from plait.data.fingerprints import checksum_of, crc32_of
from plait.recipe.changes import stored_recipe
from plait.recipe.constraints import Count, CountOrZero
from plait.recipe.entries import from_python
from plait.recipe.legacy_defaults import with_legacy_defaults
from plait.recipe.parsing import parse

FORMAT = 2
MANIFEST, INDEX = "checkpoint.json", "index.json"
WEIGHTS = "weights"
_CHECKSUM = "crc32"


class Damaged(Exception):
    """A checkpoint is not as it was written. The message says how."""


@dataclass(frozen=True)
class FileChecksum:
    size: CountOrZero
    crc32: CountOrZero


@dataclass(frozen=True)
class Progress:
    step: CountOrZero = 0
    """The steps done. Batches and learning rates are functions of the step, so this is all their state."""
    accepted_rows: CountOrZero = 0
    rejected_rows: CountOrZero = 0
    nonfinite: CountOrZero = 0
    """The number of consecutive steps, up to this one, that were skipped."""
    unvalidated: bool = False
    """Whether the validation after this step was cut short, and so is still to do."""
    recent_rows: tuple[tuple[CountOrZero, CountOrZero], ...] = ()
    """The rows drawn and the rows rejected, for each of a few stretches of recent steps."""
    listed_rows: CountOrZero | None = None
    """The number of lines in `rejected.jsonl`. Later lines are from steps that will be run again."""
    vanished_row: CountOrZero | None = None
    """The row whose media vanished, if that stopped the run."""
    sampled_video: bool = False
    """Whether any step had frames from a video file, so that the export must sample frames alike."""


@dataclass(frozen=True)
class DataFingerprint:
    rows: tuple[CountOrZero, ...]
    """The number of rows in each source."""
    first_batch: CountOrZero
    """A checksum of the first batch's row numbers."""
    contents: tuple[tuple[CountOrZero, CountOrZero, CountOrZero | None], ...] = ()
    """Some rows, each with the `text` and `media` of its `RowFingerprint`."""
    files: tuple[tuple[CountOrZero, CountOrZero | None], ...] = ()
    """The `checksum` and `place` of each `FileFingerprint`."""
    texts: tuple[tuple[CountOrZero, CountOrZero], ...] = ()
    """In a checkpoint of 0.1.0, some rows, each with its `text_checksum`."""


@dataclass(frozen=True)
class Devices:
    """What the plan was made for, so that the same devices get the same plan again."""

    node_of_rank: tuple[CountOrZero, ...]
    memory: Count
    profile: dict[str, Any] | None
    """The content of a cluster file."""


@dataclass(frozen=True)
class Run:
    recipe: dict[str, Any]
    """The recipe with every `auto` resolved."""
    steps: Count
    data: DataFingerprint
    base: dict[str, float]
    """A partial sum of each tensor of the base model that has no checksum."""
    devices: Devices
    same_rows_until: CountOrZero | None = 0
    """In a run that plait 0.1.0 began, the step up to which its rows are known to train as they did there.

    None in a run that began later. Checkpoints of 0.1.0 lack the key.
    """
    base_checksums: dict[str, CountOrZero] = field(default_factory=dict)
    """A checksum of some rows of each tensor in the base model's files. Format 1 lacks this and the next."""
    model_files: dict[str, dict[str, CountOrZero]] = field(default_factory=dict)
    """A checksum of each of the base model's other files, by recipe key."""


@dataclass(frozen=True)
class Manifest:
    format: int
    progress: Progress
    updates: dict[str, CountOrZero]
    """AdamW's step count for each part."""
    run: Run
    files: dict[str, FileChecksum]

    def encode(self) -> bytes:
        content = asdict(self)
        return json.dumps(content | {_CHECKSUM: checksum_of(content)}, indent=1).encode() + b"\n"


def read_manifest(folder: Path, step: int | None = None) -> Manifest:
    """Reads a checkpoint's manifest, which must be of `step` if that is given."""
    return read_manifest_file(folder / MANIFEST, step)


def read_manifest_file(file: Path, step: int | None = None) -> Manifest:
    try:
        content = json.loads(_read(file))
    except (ValueError, RecursionError) as error:
        raise Damaged(f"its {MANIFEST} is not JSON ({cause_of(error)})") from None
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise PlaitError(
            f"{file.parent} has format {version}, and this plait reads up to {FORMAT}; upgrade plait"
        )
    is_intact = _take_checksum(content)
    try:
        manifest: Manifest = parse(from_python(content, MANIFEST), Manifest)
        if manifest.format == 1:
            manifest = _from_format_1(manifest)
        stored_recipe(manifest.run.recipe)
    except PlaitError as error:
        if is_intact and "unknown key" in str(error):
            raise PlaitError(
                f"{file.parent} seems to be from a newer plait ({cause_of(error)}); upgrade plait"
            ) from None
        raise Damaged(f"its {MANIFEST} cannot be used ({cause_of(error)})") from None
    done = manifest.progress.step
    if INDEX not in manifest.files or any(Path(name).name != name for name in manifest.files):
        raise Damaged(f"its {MANIFEST} lists other files than a checkpoint has")
    if step not in (None, done):
        raise Damaged(f"it is of step {done}, not of the one in its name")
    if not is_intact:
        raise Damaged(f"its {MANIFEST} fails its checksum")
    if not max(manifest.updates.values(), default=0) <= done <= manifest.run.steps:
        raise Damaged(f"its {MANIFEST} counts more updates than steps, or more steps than the run has")
    return manifest


def _from_format_1(manifest: Manifest) -> Manifest:
    """Adds the settings that describe 0.1.0's behaviour to the recipe. Missing fields keep their defaults."""
    return replace(manifest, run=replace(manifest.run, recipe=with_legacy_defaults(manifest.run.recipe)))


def _take_checksum(content: Any) -> bool:
    """Removes the checksum from `content`, and says whether it matches. Format 1 has none."""
    if not isinstance(content, dict):
        return False
    if (checksum := content.pop(_CHECKSUM, None)) is None:
        return content.get("format") == 1
    return checksum == checksum_of({each.name: content.get(each.name) for each in fields(Manifest)})


def check_file(path: Path, stamp: FileChecksum) -> None:
    try:
        if (size := path.stat().st_size) != stamp.size:
            raise Damaged(f"{path.name} has {size:,} of its {stamp.size:,} bytes")
        checksum = crc32_of(path)
    except OSError as error:
        raise _unread(path, error) from None
    if checksum != stamp.crc32:
        raise Damaged(f"{path.name} fails its checksum")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unread(path, error) from None


def _unread(path: Path, error: OSError) -> Exception:
    """A failing mount or a permission is no reason to give a checkpoint up."""
    if isinstance(error, FileNotFoundError):
        return Damaged(f"{path.name} is missing")
    return PlaitError(f"cannot read {path} ({error.strerror}); fix that, and run the command again")
