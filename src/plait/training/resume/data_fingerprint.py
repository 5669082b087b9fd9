"""Fingerprints by which a run recognizes its data, wherever they have been moved."""

import zlib

from plait.checkpoint.manifest import DataFingerprint
from plait.core.sampler.batches import Batches
from plait.loader import tasks
from plait.loader.fingerprinting import Fingerprints
from plait.loader.workers import Workers


def fingerprint_data(workers: Workers, batches: Batches, fingerprints: Fingerprints) -> DataFingerprint:
    """Fingerprints the data. Rows that cannot be read are left out, so that they may be fixed.

    Where every row has a fingerprint, the files are left out, so that they may be saved in another form.
    """
    files = fingerprints.files.values() if len(fingerprints.rows) < batches.rows else ()
    return DataFingerprint(
        row_counts(workers),
        _first_batch(batches),
        contents=tuple((row, found.text, found.media) for row, found in fingerprints.rows.items() if found),
        files=tuple((each.checksum, each.place) for each in files),
    )


def order_change(saved: DataFingerprint, workers: Workers, batches: Batches) -> str | None:
    """Describes a change after which the position in the data would mean nothing."""
    if (counts := row_counts(workers)) != saved.rows:
        before, now = (" + ".join(f"{count:,}" for count in each) for each in (saved.rows, counts))
        return f"data.path had {before} rows and now has {now}"
    if _first_batch(batches) != saved.first_batch:
        return "data.path is cut into other shards or row groups than it was, which changes the rows' order"
    return None


def content_change(saved: DataFingerprint, workers: Workers, fingerprints: Fingerprints) -> str | None:
    def place(row: int) -> str:
        return "{}, row {}".format(*workers.reader.dataset.locate(row))

    texts = [(row, text, workers.read(row, tasks.text_checksum, row)) for row, text in saved.texts]
    for row, text, now in texts:
        if now.result() != text:
            return f"data.path has other text than it had, as in {place(row)}"
    for row, text, media in (each for each in saved.contents if each[0] in fingerprints.rows):
        if (found := fingerprints.rows[row]) is None or found.text != text:
            unread = None if found else workers.read(row, tasks.unopenable, row).result()
            return f"data.path has other text than it had, as in {unread[1] if unread else place(row)}"
        if media is not None and found.media not in (media, None):
            return f"data.path has other media than it had, as in {place(row)}"
        if media is not None and found.media is None and (lost := media_loss(workers, row)):
            return lost
    if saved.files and len(saved.files) != len(fingerprints.files):
        return "data.path has another number of files than it had"
    for (checksum, where), (name, file) in zip(saved.files, fingerprints.files.items(), strict=False):
        if where == file.place and checksum != file.checksum:
            return f"data.path has other content than it had, in {name}"
    return None


def media_loss(workers: Workers, row: int) -> str | None:
    found = workers.read(row, tasks.unopenable, row).result()
    return found and f"data.path lacks media that it had, as in {found[1]}"


def row_counts(workers: Workers) -> tuple[int, ...]:
    return tuple(len(source.rows) for source in workers.reader.dataset.sources)


def _first_batch(batches: Batches) -> int:
    return zlib.crc32(" ".join(map(str, batches.indices(0))).encode())
