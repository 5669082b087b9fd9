"""Fingerprints by which a run recognizes its base model, wherever that has been moved."""

import json
import math
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from transformers.utils.hub import cached_file

from plait.checkpoint.manifest import Run
from plait.core.parts import BACKBONE, GENERATORS
from plait.data.fingerprints import checksum_of
from plait.models.weights.hub import Origin
from plait.models.weights.lazy_model import LazyModel
from plait.models.weights.tensor_files import FileTensor, Stored, whole
from plait.recipe import PIECE_KEYS, ModelSettings

_CONFIG, _TOKENIZER = "config.json", "tokenizer.json"
_OF_PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_OF_TOKENIZER = (_TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_IN_PLACE_OF_TOKENIZER = ("vocab.json", "merges.txt", "tokenizer.model")
_OF_TEMPLATE = ("chat_template.jinja", "chat_template.json")
_OF_PIPELINE = ("model_index.json", "unet/config.json", "vae/config.json", "scheduler/scheduler_config.json")
# These say who saved a file, or where from.
_PROVENANCE = ("transformers_version", "_diffusers_version", "_name_or_path", "name_or_path", "is_local")
_SAMPLED_ROWS, _MOST_ELEMENTS_READ_WHOLE = 4, 2**16


def fingerprint_model_files(model: ModelSettings, *, of_hub: bool = True) -> dict[str, dict[str, int]]:
    """Checksums each file that is not weights, by recipe key. The model must have been opened."""
    text = (_CONFIG, *_OF_TOKENIZER, *(() if model.chat_template else _OF_TEMPLATE))
    wanted: list[tuple[str, str | None, tuple[str, ...]]] = [
        ("model.pretrained", model.pretrained, (*text, *_OF_PROCESSOR)),
        (PIECE_KEYS[BACKBONE], model.backbone.pretrained if model.backbone else None, text),
    ]
    for phase, piece in model.pieces.items():
        names = _OF_PIPELINE if phase in GENERATORS else (_CONFIG, *_OF_PROCESSOR[:2])
        wanted.append((PIECE_KEYS[phase], piece.pretrained, names))
    return {
        key: dict(_checksums(Origin(key, name), names))
        for key, name, names in wanted
        if name and (of_hub or Path(name).is_dir())
    }


def model_files_change(run: Run, model: ModelSettings, *, of_hub: bool = True) -> str | None:
    for key, files in fingerprint_model_files(model, of_hub=of_hub).items():
        before = run.model_files.get(key, files)
        for name in before | files:
            if name not in files:
                return f"the model ({key}) no longer has its {name}"
            if before.get(name) != files[name]:
                return f"the model ({key}) {'has another' if name in before else 'now has a'} {name}"
    return None


def fingerprint_new_weights(stored: Mapping[str, Stored], trainable: Collection[str]) -> dict[str, float]:
    """Sums part of each newly initialized frozen weight. A checkpoint holds the trainable ones whole."""
    new = (name for name, each in stored.items() if not isinstance(each, FileTensor))
    return {name: _sum(stored[name]) for name in new if name not in trainable}


def fingerprint_stored_weights(stored: Mapping[str, Stored]) -> dict[str, int]:
    """Checksums each weight that comes from a file, which is bit-identical on any machine."""
    return {name: _checksum(each) for name, each in stored.items() if isinstance(each, FileTensor)}


def base_change(run: Run, model: LazyModel) -> str | None:
    parameters = dict(model.module.named_parameters())
    for name in run.base | run.base_checksums:
        if name not in parameters:
            return f"the model (model.pretrained, or a piece) no longer has {name}"
        stored = model.stored[parameters[name]]
        if name in run.base_checksums:
            is_same = _checksum(stored) == run.base_checksums[name]
        else:
            # Seeded weights differ in their last digits between machines.
            is_same = math.isclose(_sum(stored), run.base[name], rel_tol=1e-5)
        if not is_same:
            return f"the model (model.pretrained, or a piece) has other weights than it had, as in {name}"
    return None


def _checksums(origin: Origin, names: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    if _TOKENIZER in names and not _found(origin, _TOKENIZER):
        names += _IN_PLACE_OF_TOKENIZER
    for name in names:
        if path := _found(origin, name):
            with origin.reading(name):
                yield name, _content_checksum(path)


def _found(origin: Origin, name: str) -> Path | None:
    """Looks only in the cache: a file that opening the model has not fetched is one that it has not read."""
    with suppress(OSError):
        if path := cached_file(origin.name, name, revision=origin.revision, local_files_only=True):
            return Path(path)
    return None


def _content_checksum(path: Path) -> int:
    """A checksum that stays the same if the file is only saved again."""
    content = path.read_bytes()
    with suppress(ValueError):
        if path.suffix == ".json" and isinstance(values := json.loads(content), dict):
            return checksum_of({key: value for key, value in values.items() if key not in _PROVENANCE})
    return zlib.crc32(content.replace(b"\r\n", b"\n"))


def _sum(stored: Stored) -> float:
    """The sum of absolute values of a tensor's first and last rows."""
    return sum(float(stored[each].double().nan_to_num(0, 0, 0).abs().sum()) for each in _rows(stored, 2))


def _checksum(stored: Stored) -> int:
    is_small, checksum = math.prod(stored.shape) <= _MOST_ELEMENTS_READ_WHOLE, 0
    for region in [whole(stored.shape)] if is_small else _rows(stored, _SAMPLED_ROWS):
        checksum = zlib.crc32(stored[region].detach().float().numpy().tobytes(), checksum)
    return checksum


def _rows(stored: Stored, count: int) -> list[tuple[slice, ...]]:
    """Picks rows evenly from a tensor's first to its last. A vector is one row."""
    if not (region := whole(stored.shape))[1:]:
        return [region]
    chosen = sorted({(stored.shape[0] - 1) * at // (count - 1) for at in range(count)})
    return [(slice(at, at + 1), *region[1:]) for at in chosen]
