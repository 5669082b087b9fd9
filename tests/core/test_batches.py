import pytest

from plait.core.batches import Batches


def epoch(batches, number):
    first = number * batches.steps_per_epoch
    return [
        index for step in range(first, first + batches.steps_per_epoch) for index in batches.indices(step)
    ]


def test_without_shuffling_rows_come_in_file_order_and_the_last_batch_is_short():
    batches = Batches(rows=5, size=2, seed=0, shuffle=False)
    assert [batches.indices(step) for step in range(4)] == [[0, 1], [2, 3], [4], [0, 1]]


@pytest.mark.parametrize(("rows", "size", "steps"), [(1, 4, 1), (8, 4, 2), (9, 4, 3)])
def test_every_epoch_holds_every_row_once(rows, size, steps):
    batches = Batches(rows, size, seed=-3, shuffle=True)
    assert batches.steps_per_epoch == steps
    assert sorted(epoch(batches, 0)) == sorted(epoch(batches, 5)) == list(range(rows))


def test_every_seed_and_epoch_has_an_order_of_its_own():
    orders = {tuple(epoch(Batches(50, 8, seed, True), number)) for seed in range(3) for number in range(3)}
    assert len(orders) == 9


def test_a_batch_does_not_depend_on_earlier_calls():
    forwards = [Batches(10, 4, 1, True).indices(step) for step in range(12)]
    backwards = [Batches(10, 4, 1, True).indices(step) for step in reversed(range(12))]
    assert forwards == backwards[::-1]
