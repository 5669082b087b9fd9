"""The tree over which ranks exchange shapes. Each rank is a thread with a gloo group of its own."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from plait.distributed.tree_gather import all_gather_bytes, gather_nonempty


def on_ranks(count, call):
    store = dist.HashStore()

    def as_rank(rank):
        group, gloo = dist.ProcessGroup(store, rank, count), dist.ProcessGroup.BackendType.GLOO
        backend = dist.ProcessGroupGloo(store, rank, count, timedelta(seconds=20))
        group._register_backend(torch.device("cpu"), gloo, backend)
        group._set_default_backend(gloo)
        return call(rank, group), group

    with ThreadPoolExecutor(count) as pool:
        return [result for result, _ in list(pool.map(as_rank, range(count)))]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8, 13])
def test_every_rank_gets_all_in_order(ranks, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shares = [bytes([rank]) * (rank % 3 * 70_000) for rank in range(ranks)]
    news = [{rank: "late"} if rank % 4 == 2 else {} for rank in range(ranks)]
    results = on_ranks(
        ranks,
        lambda rank, group: (
            all_gather_bytes(shares[rank], group),
            gather_nonempty(None, group),
            gather_nonempty(news[rank], group),
        ),
    )
    assert results == [(b"".join(shares), [], list(filter(None, news)))] * ranks
