import json
from dataclasses import replace

import pytest

from plait.core.errors import PlaitError
from plait.core.parts import PartSize
from plait.core.phases import Cost
from plait.core.shapes import Load
from plait.cost.cluster import Link
from plait.cost.measured import MeasuredPhase, PassCosts, fingerprint
from plait.planner.cluster_file import open_cluster, write_cluster
from plait.planner.stages import Partitioner
from plait.recipe import Layout
from plait.training.probes import fit

SIZES = {"backbone": PartSize(1000, 800, blocks=8, width=10, heads=2, num_kv_heads=2)}
PASSES = {"forward": [1e-3, 0, 0, 0.5], "backward": [2e-3, 0, 0, 0.5]}
# Every later release must read this.
VERSION_1 = {
    "version": 1,
    "device_type": "cpu",
    "devices": 4,
    "devices_per_node": 2,
    "precision": "fp32",
    "flops": 1e11,
    "memory": 8000000000,
    "memory_bandwidth": 2e10,
    "inside": {"bandwidth": 2e9, "latency": 1e-05},
    "between": {"bandwidth": 1e8, "latency": 0.001},
    "phases": {"backbone-383ba79c": {"first": PASSES, "middle": PASSES, "last": PASSES}},
}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "cluster.json").write_text(json.dumps(VERSION_1))
    return tmp_path / "cluster.json"


def test_a_version_1_file_is_read_whole_and_written_back(file, tmp_path):
    cluster = open_cluster(file)
    assert (cluster.node_of_rank, cluster.link(0, 2)) == ((0, 0, 1, 1), Link(1e8, 1e-3))
    assert list(cluster.gpu.measured) == [fingerprint("backbone", SIZES, ["backbone"])]
    write_cluster(cluster, tmp_path / "again")
    assert json.loads((tmp_path / "again").read_text()) == VERSION_1
    assert open_cluster(f"{file}:6").node_of_rank == (0, 0, 1, 1, 2, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "has version 2.*upgrade plait"),
        ({"version": None}, "version"),
        ({"flops": 1979}, "flops must be a number"),
        ({"devices": "many"}, "devices must be a whole number"),
        ({"between": None}, "no link between nodes, which 4 devices need"),
        ({"inside": {"bandwidth": 1e9}}, "inside.latency is required"),
    ],
)
def test_a_mistake_in_a_file_is_named(file, changes, message):
    file.write_text(json.dumps(VERSION_1 | changes))
    with pytest.raises(PlaitError, match=message):
        open_cluster(file)


def test_measured_costs_replace_modelled_ones_only_for_the_model_that_was_measured(file):
    first, middle, last = (PassCosts(Cost(each), Cost(2 * each)) for each in (3.0, 1.0, 5.0))
    known = {fingerprint("backbone", SIZES, ["backbone"]): MeasuredPhase(first, middle, last)}
    gpu = replace(open_cluster(file).gpu, measured=known, memory_bandwidth=float("inf"))

    def stage(blocks, layout=Layout(), sizes=SIZES):  # noqa: B008
        return Partitioner(sizes, {"backbone": layout}, ["backbone"], None, gpu, 4).stage("backbone", blocks)

    assert [stage(blocks).forward.linear for blocks in (range(3), range(3, 6), range(6, 8))] == [5, 3, 6]
    assert stage(range(3, 6), Layout(tp=2)).forward.linear == pytest.approx(1.5)
    assert stage(range(3, 6), Layout(recompute="full")).backward.linear == pytest.approx(9)
    assert (
        stage(range(3), sizes={"backbone": replace(SIZES["backbone"], parameters=999)}).forward.linear < 1e-6
    )


def test_a_fit_finds_the_costs_that_made_its_times():
    cost = Cost(1e-3, 1e-6, 2e-3, 0.01)
    loads = [
        Load(100, 100**2, 50),
        Load(1000, 4 * 250**2, 100),
        Load(500, 2 * 250**2, 400),
        Load(999, 999**2, 300),
    ]
    unseen = Load(700, 700**2, 10)
    assert fit({load: cost.of(load) for load in loads}).of(unseen) == pytest.approx(cost.of(unseen))
