"""A step's shapes, through the table that the ranks exchange."""

import pickle
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from plait.core.shape_table import ShapeTable, tabulate
from plait.core.shapes import BatchShape, SampleShape

ITEMS = st.lists(st.tuples(st.integers(1, 10**6), st.integers(0, 999)), min_size=1, max_size=3)
SHAPES = st.builds(
    SampleShape,
    st.integers(1, 10**6),
    st.integers(0, 99),
    st.dictionaries(st.sampled_from(["vision", "audio", "image_generator"]), ITEMS),
).map(lambda shape: replace(shape, packed_items=repr(shape).encode() if shape.items else b""))
# A row may come twice in a step, and a rejected one has no samples.
ROWS = st.lists(st.tuples(st.sampled_from([0, 1, 2, 2**40]), st.lists(SHAPES, max_size=3)), max_size=6)


def plain(batch):
    def listed(*columns):
        return [(column.dtype, column.tolist()) for column in columns]

    tables = [
        (name, listed(each.sample, each.tokens, each.backbone_tokens)) for name, each in batch.items.items()
    ]
    return listed(batch.tokens, batch.supervised), tables


@given(ROWS, st.integers(0, 6), st.sets(st.integers(0, 2)))
def test_two_ranks_tables_give_back_the_shapes(rows, cut, failed):
    turns = list(enumerate(shapes for _, shapes in rows))
    table = tabulate(dict(turns[:cut])) + tabulate(dict(turns[cut:]))
    packed = [shape.packed_items for _, shapes in rows for shape in shapes]
    shape_table = ShapeTable.of(table, [row for row, _ in rows], b"".join(packed))
    assert [shape_table.shape_of(at).packed_items for at in range(len(packed))] == packed
    origins = [(row, place, shape) for row, shapes in rows for place, shape in enumerate(shapes)]

    assert plain(shape_table.batch) == plain(BatchShape.of([shape for *_, shape in origins]))
    assert [
        (shape_table.rows[at], shape_table.places[at], shape_table.shape_of(at)) for at in range(len(origins))
    ] == [(row, place, replace(shape, continues=place > 0)) for row, place, shape in origins]
    kept = [shape for row, _, shape in origins if row not in failed]
    assert plain(shape_table.without(failed)) == plain(BatchShape.of(kept))
    for phase in shape_table.batch.items:
        owners = [row for row, _, shape in origins for _ in shape.items.get(phase, ())]
        assert list(zip(*shape_table.number_items(phase), strict=True)) == [
            (row, owners[:at].count(row)) for at, row in enumerate(owners)
        ]


def test_a_batch_reaches_its_worker_with_the_dtype_of_numpys_quick_paths():
    batch = BatchShape.of([SampleShape(5, 2, {"vision": [(16, 4)]})])
    sent = pickle.loads(pickle.dumps(batch))
    assert plain(sent) == plain(batch)
    assert sent.tokens.dtype is sent.items["vision"].backbone_tokens.dtype is np.dtype(np.int64)
