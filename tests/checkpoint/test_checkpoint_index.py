import pytest

from plait.checkpoint.writing import index_of

SHAPES = {"weight": (4, 2), "scale": ()}


def rows(start, stop):
    return "weight", (slice(start, stop), slice(0, 2))


def test_the_index_says_which_rank_wrote_each_chunk():
    assert index_of([[rows(0, 1), ("scale", ())], [], [rows(1, 4)]], SHAPES) == {
        "weight": {"shape": [4, 2], "chunks": [[0, [0, 0], [1, 2]], [2, [1, 0], [3, 2]]]},
        "scale": {"shape": [], "chunks": [[0, [], []]]},
    }


@pytest.mark.parametrize("second", [rows(2, 3), rows(1, 3), rows(3, 5)], ids=["gap", "overlap", "outside"])
def test_chunks_must_cover_a_tensor_exactly_once(second):
    with pytest.raises(RuntimeError, match="do not cover weight"):
        index_of([[rows(0, 2)], [second]], SHAPES)
