"""The mesh against a numpy grid of the same ranks."""

from itertools import product

import numpy as np
import pytest

from plait.core.mesh import AXES, Mesh, side_by_side
from plait.core.phases import Cost, Phase, Stage

MESHES = [
    Mesh(pp=pp, dp=dp, tp=tp, first_rank=first_rank)
    for pp, dp, tp, first_rank in product((1, 3), (1, 2, 3), (1, 4), (0, 5))
]
ADJACENT = [("pp",), ("dp",), ("tp",), ("pp", "dp"), ("dp", "tp"), AXES]


def coordinates_of(mesh):
    grid = mesh.first_rank + np.arange(mesh.pp * mesh.dp * mesh.tp).reshape(mesh.pp, mesh.dp, mesh.tp)
    return {int(rank): dict(zip(AXES, at, strict=True)) for at, rank in np.ndenumerate(grid)}


def phase_on(mesh, pp_ranks, **more):
    stages = [Stage(range(at, at + 1), each, at, (), Cost(), Cost()) for at, each in enumerate(pp_ranks)]
    return Phase(tuple(stages), mesh, "quadratic", False, 1, 1, **more)


def test_ranks_and_coordinates_are_those_of_the_grid():
    for mesh in MESHES:
        expected = coordinates_of(mesh)
        assert list(mesh.ranks) == list(expected)
        for rank, at in expected.items():
            assert {axis: mesh.coordinate(rank, axis) for axis in AXES} == at and mesh.rank_at(**at) == rank
        columns = {axis: mesh.coordinate(np.array(mesh.ranks), axis) for axis in AXES}
        assert mesh.rank_at(**columns).tolist() == list(expected)


@pytest.mark.parametrize("axes", ADJACENT)
def test_a_group_is_the_ranks_that_differ_only_along_its_axes(axes):
    for mesh in MESHES:
        at, fixed = coordinates_of(mesh), [axis for axis in AXES if axis not in axes]
        for rank in at:
            expected = [other for other in at if all(at[other][axis] == at[rank][axis] for axis in fixed)]
            assert list(mesh.group(rank, *axes)) == expected
        assert sorted(rank for group in mesh.groups(*axes) for rank in group) == list(at)


@pytest.mark.parametrize("axes", [("pp", "tp"), ("tp", "dp")])
def test_a_group_along_other_axes_is_refused(axes):
    with pytest.raises(ValueError, match="adjacent axes"):
        Mesh(pp=2, dp=2, tp=2).group(0, *axes)


def test_every_rank_of_a_tp_group_sends_and_bears_the_load():
    for mesh in MESHES:
        groups = mesh.groups("tp")
        for group in groups:
            assert sorted(mesh.sender(group[-1], target) for target in range(7, 7 + mesh.tp)) == list(group)
        rank_of, costs = np.array([groups[0][0], groups[-1][0], groups[0][0]]), np.array([1, 2, 4])
        expected = [costs[np.isin(rank_of, mesh.group(rank, "tp"))].sum() for rank in mesh.ranks]
        assert mesh.loads(rank_of, costs).tolist() == expected


def test_meshes_side_by_side_share_no_rank():
    meshes = side_by_side([Mesh(pp=2, tp=2), Mesh(dp=3), Mesh()])
    assert [mesh.ranks for mesh in meshes] == [range(4), range(4, 7), range(7, 8)]


def test_a_phase_names_a_group_for_each_purpose():
    mesh = Mesh(pp=3, dp=2, tp=4, first_rank=2)
    phase = phase_on(mesh, [0, 1, 2, 0, 1, 2], num_kv_heads=2, tied=True)
    assert phase.stages_on(16) == (1, 4) and phase.replica_of(16) == 1
    assert phase.tp_group(16) == phase.lockstep_group(16) == phase.ranks(4, 1) == range(14, 18)
    assert list(phase.dp_group(16)) == [12, 16] and list(phase.kv_group(16)) == [16, 17]
    assert phase.embedding_group(8) == phase.embedding_group(24) == (8, 24)
    assert phase.embedding_group(16) == phase.embedding_group(0) == phase.stages_on(26) == ()
    assert phase_on(mesh, [0, 1, 2], sharded=True).lockstep_group(16) == range(10, 18)
    assert phase_on(mesh, [2]).replica_of(16) is None
