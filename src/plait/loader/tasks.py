"""What a worker can be asked to do."""

import pickle
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.core.errors import RowError
from plait.core.plan import Plan
from plait.core.program import Microbatch
from plait.core.sample.media_source import Url
from plait.core.sample.preprocessor import Payload
from plait.core.shape_table import ShapeTable
from plait.core.shapes import BatchShape, ItemKey, SampleShape
from plait.data.fields.references import stored_media
from plait.data.fingerprints import RowFingerprint, row_fingerprint
from plait.data.media.opening import describe, open_media, unreadable
from plait.data.remote.downloads import fetch_media
from plait.data.samples import Rejection, SampleReader
from plait.loader.collate import Arrays, collate_step
from plait.schedule.compiler import CompiledStep, compile_rank
from plait.simulator.memory import peak_bytes

Measured = list[SampleShape] | Rejection
"""The shapes of a row's samples."""


class Wanted(NamedTuple):
    """One of a row's samples."""

    place: int
    shape: SampleShape
    items: dict[ItemKey, int]
    """Each with its place among the sample's own."""


def measure(reader: SampleReader, rows: Sequence[int], *, decoding: bool = False) -> list[Measured]:
    """Without `decoding`, media are judged by their headers."""
    measured: list[Measured] = []
    for row in rows:
        try:
            samples = reader.decodable_samples(row) if decoding else reader.samples(row)
            measured.append([sample.shape for sample in samples])
        except RowError as error:
            measured.append(reader.rejection(row, error))
    return measured


def fingerprints(reader: SampleReader, rows: Sequence[int]) -> list[RowFingerprint | None]:
    def of(row: int) -> RowFingerprint | None:
        with suppress(RowError):
            return row_fingerprint(reader.dataset.conversation(row))
        return None

    return list(map(of, rows))


def unopenable(reader: SampleReader, row: int) -> tuple[int, Rejection] | None:
    """The row and the reason, if one of its media cannot be opened. No download is taken from the cache."""
    try:
        for kind, medium in stored_media(reader.dataset.conversation(row)):
            try:
                (
                    fetch_media(medium.address, fresh=True) if isinstance(medium, Url) else open_media(medium)
                ).close()
            except (OSError, ValueError) as error:
                raise RowError(f"{describe(kind, medium)} {unreadable(error)}") from None
    except RowError as error:
        return row, reader.rejection(row, error)
    return None


def first_resized(
    reader: SampleReader, sizes: Mapping[int, Mapping[str, int]]
) -> tuple[int, Rejection] | None:
    """Finds the first row with a media file that no longer has its recorded size, or is gone."""
    for row, files in sizes.items():
        for path, size in files.items():
            try:
                problem = Path(path).stat().st_size != size and "has another size than it had"
            except OSError as error:
                problem = unreadable(error)
            if problem:
                return row, reader.rejection(row, RowError(f"{path} {problem}"))
    return None


def text_checksum(reader: SampleReader, row: int) -> int | None:
    """A row's checksum as the checkpoints of 0.1.0 store it."""
    try:
        turns = [turn.with_functions_as_text() for turn in reader.dataset.conversation(row).turns]
    except RowError:
        return None
    text = "".join(piece for turn in turns for piece in turn.content if isinstance(piece, str))
    return zlib.crc32("".join(text.split()).encode(errors="replace"))


def fetch_early(reader: SampleReader, row: int) -> None:
    reader.dataset.fetch_early(row)


def compile_step(_: SampleReader, batch: BatchShape, plan: Plan, rank: int, verify: bool) -> CompiledStep:
    return compile_rank(batch, plan, rank, verify_all=verify)


def weigh_step(_: SampleReader, batch: BatchShape, plan: Plan, rank: int, kind: str) -> float:
    """The rank's peak bytes, on a device of that kind."""
    return peak_bytes(rank, compile_rank(batch, plan, rank).actions, batch, plan, kind)


def decode(
    reader: SampleReader, row: int, wanted: Mapping[int, Wanted]
) -> tuple[bytes, dict[ItemKey, Payload]] | Rejection:
    """The wanted samples and the payloads of their wanted items, by their ids in the step.

    The samples are pickled, since the trainer only hands them on to `collate`.
    """
    try:
        found = dict(enumerate(reader.samples(row)))
        if any(each.place not in found or found[each.place].shape != each.shape for each in wanted.values()):
            raise RowError("it changed on disk while it was being read")
        items = {
            (phase, item): (phase, found[each.place].items[phase][place])
            for each in wanted.values()
            for (phase, item), place in each.items.items()
        }
        # Only a contiguous array can leave a worker outside its pickle.
        decoded = map(np.ascontiguousarray, reader.payloads(row, list(items.values())))
        payloads: dict[ItemKey, Any] = dict(zip(items, decoded, strict=True))
        return pickle.dumps({sample: found[each.place] for sample, each in wanted.items()}), payloads
    except RowError as error:
        return reader.rejection(row, error)


def collate(
    _: SampleReader,
    microbatches: Sequence[Microbatch],
    table: ShapeTable,
    decoded: Sequence[bytes],
    failed: Collection[int],
    noise: tuple[int, int],
) -> dict[Microbatch, Arrays]:
    samples = {at: sample for row in decoded for at, sample in pickle.loads(row).items()}
    return collate_step(microbatches, table, samples, failed, noise)
