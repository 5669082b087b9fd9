"""What a worker can be asked to do."""

import pickle
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from plait.core.errors import RowError
from plait.core.plan import Plan
from plait.core.program import Microbatch
from plait.core.sample.media_source import Url
from plait.core.sample.preprocessor import Item, Payload, Sample
from plait.core.shape_table import ShapeTable
from plait.core.shapes import BatchShape, ItemKey, SampleShape
from plait.data.fields.references import stored_media
from plait.data.fingerprints import RowFingerprint, row_fingerprint
from plait.data.media.opening import describe, open_media, unreadable
from plait.data.remote.downloads import fetch_media
from plait.data.samples import CHANGED_ON_DISK, Rejection, SampleReader, payloads
from plait.loader.collate import Arrays, collate_step
from plait.loader.packed_items import items_of, pack_items, unpack_items
from plait.schedule.compiler import CompiledStep, compile_rank
from plait.simulator.memory import peak_bytes

Measured = list[SampleShape] | Rejection
"""The shapes of a row's samples."""
RowSample = tuple[int, SampleShape]
"""A sample's index among those of its row, and its shape."""


def measure(reader: SampleReader, rows: Sequence[int], *, decoding: bool = False) -> list[Measured]:
    """Without `decoding`, media are judged by their headers."""
    measured: list[Measured] = []
    for row in rows:
        try:
            samples = reader.decodable_samples(row) if decoding else reader.samples(row)
            measured.append([replace(each.shape, packed_items=pack_items(each)) for each in samples])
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
    reader: SampleReader, row: int, samples: Mapping[int, RowSample], items: Mapping[ItemKey, Item]
) -> tuple[bytes, dict[ItemKey, Payload]] | Rejection:
    """Tokenizes a row only if some of its `samples` are wanted, and decodes these `items`.

    Both are keyed by their ids in the step. The samples come pickled, since the trainer only hands them on.
    """
    try:
        conversation = reader.dataset.conversation(row)
        found = reader.tokenize(row, conversation) if samples else []
        for place, shape in samples.values():
            if place >= len(found) or not _matches(found[place], shape):
                raise RowError(CHANGED_ON_DISK)
        wanted = [(phase, item) for (phase, _), item in items.items()]
        decoded = payloads(conversation, reader.preprocessor, wanted, reduced=reader.reduced)
        # Only a contiguous array can leave a worker outside its pickle.
        arrays: dict[ItemKey, Any] = dict(zip(items, map(np.ascontiguousarray, decoded), strict=True))
        return pickle.dumps({at: found[place] for at, (place, _) in samples.items()}), arrays
    except RowError as error:
        return reader.rejection(row, error)


def _matches(sample: Sample, measured: SampleShape) -> bool:
    return sample.shape == measured and items_of(sample) == unpack_items(measured.packed_items)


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
