"""Prepares steps ahead of the executor: shapes first, then the program, and only then media."""

import pickle
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from plait.core.errors import ProgramError
from plait.core.parts import BACKBONE
from plait.core.plan import Plan
from plait.core.program import Forward, Microbatch, RankProgram
from plait.core.sample.preprocessor import Item, Payload
from plait.core.sampler.batches import Batches
from plait.core.shape_table import ShapeTable
from plait.core.shapes import BatchShape, ItemKey
from plait.data.samples import Rejection
from plait.distributed.world import World
from plait.loader import tasks
from plait.loader.collate import Arrays
from plait.loader.data_watch import DataWatch, Vanished
from plait.loader.host_to_device import as_meta, pin
from plait.loader.packed_items import unpack_items
from plait.loader.shapes import begin_shape_table, share_of
from plait.loader.workers import Workers
from plait.models.inputs import Inputs, ItemInputs
from plait.schedule.compiler import CompiledStep

# Verifying compiles every rank's program on one, while all the others wait.
_MOST_VERIFIED_RANKS = 1024


@dataclass(frozen=True, eq=False)
class PreparedStep:
    compiled: CompiledStep
    batch: BatchShape
    """The shapes from which the program was compiled."""
    counted: BatchShape
    """The shapes without the rows that then failed to decode, which have no weight."""
    inputs: Mapping[Microbatch, Inputs]
    rejections: Sequence[Rejection]
    """The rows that any rank rejected."""
    accepted_rows: int = 0
    place_of: Callable[[int], tuple[str, int]] | None = None
    """A sample's file, and its row there."""
    vanished: Vanished | None = None
    """If it is set, the data have gone, and the step must not run."""
    has_video_file: bool = False

    def sample_of(self, phase: str, member: int) -> int:
        return member if phase == BACKBONE else int(self.batch.items[phase].sample[member])

    @property
    def supervised_tokens(self) -> int:
        """The text loss's divisor, and so at least 1."""
        return max(1, int(self.counted.supervised.sum()))

    @property
    def generated_images(self) -> int:
        """The generator loss's divisor, and so at least 1."""
        return max(1, self.counted.targets)


@dataclass(frozen=True)
class DataLoader:
    """The work is the workers'; this only hands it out, and exchanges the results with the other ranks."""

    workers: Workers
    batches: Batches
    plan: Plan
    world: World
    length: int
    """The run's length in steps. No shard is fetched for a later step."""
    first: int = 0
    """The step that a run begins or resumes with."""
    fixed_noise: bool = False
    """Whether a row's noise is the same in every step."""
    watch: DataWatch | None = None

    def begin(self, step: int) -> Callable[[], PreparedStep]:
        """Starts to measure the step's rows, and gives what does the rest."""
        rows = self.batches.indices(step)
        self._fetch_early(step)
        return partial(self._prepare, step, rows, begin_shape_table(self.workers, rows, self.world))

    def _fetch_early(self, step: int) -> None:
        asked = set(self.batches.blocks_ahead(step - 1, self.length) if step > self.first else ())
        for block in self.batches.blocks_ahead(step, self.length):
            if block not in asked and self.workers.reader.dataset.object_of(block.start):
                self.workers.read(block.start, tasks.fetch_early, block.start)

    def _prepare(
        self, step: int, rows: Sequence[int], measuring: Callable[[], tuple[ShapeTable, list[Rejection]]]
    ) -> PreparedStep:
        table, rejections = measuring()
        batch = table.batch
        verify = step == self.first and self.world.rank == 0 and self.world.size <= _MOST_VERIFIED_RANKS
        compiled = self.workers.submit(tasks.compile_step, batch, self.plan, self.world.rank, verify).result()
        microbatches = computed_in(compiled.actions)
        # Every stage of the backbone needs the tokens, but only a part's first stage needs the media.
        read = list(dict.fromkeys(each.at(0) for each in microbatches if _reads_rows(each)))
        with self.world.together():
            samples, payloads, failed_here = self._decode(read, table, rows[share_of(len(rows), self.world)])
        self._check_agreement(step, compiled)

        failed = dict(ChainMap(*self.world.gather_nonempty(failed_here)))

        def payload(phase: str, item: int) -> Payload:
            items = batch.items[phase]
            # Another rank may have found that the row has changed since its shape was taken.
            if table.rows[items.sample[item]] in failed:
                return self.workers.reader.preprocessor.blank(phase, items.tokens.item(item))
            return payloads[phase, item]

        noise = self.batches.seed, 0 if self.fixed_noise else step
        collated = self.workers.submit(tasks.collate, read, table, samples, set(failed), noise).result()
        for each, arrays in collated.items():
            if isinstance(arrays, ItemInputs):
                collated[each] = replace(arrays, items=[payload(each.phase, at) for at in each.members])
        metas = self._share_metas(collated, batch)
        pinned = {each: pin(arrays, self.world.device) for each, arrays in collated.items()}
        inputs = {
            each: pinned[each.at(0)]
            if _reads_rows(each)
            else pickle.loads(metas[each.phase, each.members[0]])
            for each in microbatches
        }
        measured = set(table.rows.tolist()) if rejections else ()
        rejected = dict(zip((row for row in rows if row not in measured), rejections, strict=False)) | failed
        vanished = self.watch.vanished(table, rejected) if self.watch else None
        rejections += [failed[row] for row in rows if row in failed] if failed else []
        accepted, locate = len(rows) - len(rejections), self.workers.reader.dataset.locate

        def place_of(sample: int) -> tuple[str, int]:
            return locate(table.rows.item(sample))

        counted = table.without(failed)
        return PreparedStep(
            compiled,
            batch,
            counted,
            inputs,
            rejections,
            accepted,
            place_of,
            vanished,
            table.has_video_file,
        )

    def _share_metas(self, collated: Mapping[Microbatch, Arrays], batch: BatchShape) -> dict[ItemKey, bytes]:
        """Shares the meta tensors that later stages get for media, by each microbatch's first item."""
        cut = {name: phase for name in batch.items if len((phase := self.plan.phases[name]).stages) > 1}
        if not cut:
            return {}
        rank = self.world.rank
        # Pickled apart, so that a rank unpacks only its own.
        own = {
            (each.phase, each.members[0]): pickle.dumps(as_meta(arrays))
            for each, arrays in collated.items()
            if each.phase in cut and cut[each.phase].tp_group(rank)[0] == rank
        }
        return {key: value for each in self.world.gather_nonempty(own) for key, value in each.items()}

    def _check_agreement(self, step: int, compiled: CompiledStep) -> None:
        own = np.uint64(int(compiled.digest[:16], 16))
        others = np.flatnonzero(np.frombuffer(self.world.join(own.tobytes()), own.dtype) != own)
        if len(others):
            raise ProgramError(
                f"ranks {self.world.rank} and {others[0]} assigned step {step + 1} differently"
            )

    def _decode(
        self, microbatches: Sequence[Microbatch], table: ShapeTable, measured_here: Sequence[int]
    ) -> tuple[list[bytes], dict[ItemKey, Payload], dict[int, Rejection]]:
        """Decodes only what this rank will compute on. Failures are listed by row."""
        wanted: dict[int, tuple[dict[int, tasks.RowSample], dict[ItemKey, Item]]]
        wanted = defaultdict(lambda: ({}, {}))
        items_of = cache(lambda sample: unpack_items(table.shape_of(sample).packed_items))
        for phase, member in ((each.phase, member) for each in microbatches for member in each.members):
            if phase == BACKBONE:
                wanted[table.rows.item(member)][0][member] = table.places.item(member), table.shape_of(member)
            else:
                sample, place = table.batch.items[phase].locate(member)
                wanted[table.rows.item(sample)][1][phase, member] = items_of(sample)[phase][place]
        decoding = {row: self.workers.read(row, tasks.decode, row, *wanted[row]) for row in wanted}
        samples: list[bytes] = []
        payloads: dict[ItemKey, Payload] = {}
        failed = {}
        for row, future in decoding.items():
            result = future.result()
            if isinstance(result, Rejection):
                failed[row] = result
            else:
                samples.append(result[0])
                payloads |= result[1]
        if self.watch:
            self.watch.require_unchanged([*measured_here, *wanted])
        return samples, payloads, failed


def computed_in(actions: RankProgram) -> list[Microbatch]:
    """The microbatches that need inputs."""
    return [
        action.microbatch for action in actions if isinstance(action, Forward) and action.microbatch.members
    ]


def _reads_rows(microbatch: Microbatch) -> bool:
    return microbatch.phase == BACKBONE or not microbatch.stage
