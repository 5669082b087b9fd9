"""The rendezvous: ranks find each other, and are renumbered so that each node's ranks are contiguous."""

import os
import socket
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

from torch.distributed import DistError, FileStore, PrefixStore, Store, TCPStore, rendezvous

from plait.core.errors import RankError, cause_of
from plait.distributed.launchers import RankInfo, node_name

_LONGEST_PAUSE_S = 1.0


def rendezvous_ranks(rank_info: RankInfo, file: Path | None, seconds: float) -> tuple[Store, int]:
    """Returns a store that no earlier attempt has used, and this rank's number."""
    if rank_info.single_node:
        _keep_to_loopback()
    try:
        return _handshake(_open_store(rank_info, file, timedelta(seconds=seconds)), rank_info, seconds)
    except (DistError, OSError) as error:
        raise RankError(
            f"rank {rank_info.rank} could not reach the other {rank_info.ranks - 1} within {seconds:g} s "
            f"({cause_of(error)}). Check that all were started, and can reach MASTER_ADDR and MASTER_PORT."
        ) from None


def number_by_node(nodes: Sequence[str]) -> list[int]:
    """Each rank's new number. Fuller nodes come first, so that a smaller one splits no TP group after it."""
    sizes, order = Counter(nodes), {node: at for at, node in enumerate(dict.fromkeys(nodes))}
    ranked = sorted(range(len(nodes)), key=lambda rank: (-sizes[nodes[rank]], order[nodes[rank]]))
    return sorted(range(len(nodes)), key=ranked.__getitem__)


def _keep_to_loopback() -> None:
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def _open_store(rank_info: RankInfo, file: Path | None, timeout: timedelta) -> Store:
    if file:
        store = FileStore(str(file))
        store.set_timeout(timeout)
        return store
    if not rank_info.address:
        return next(rendezvous("env://", timeout=timeout))[0]
    # Left to itself, the store listens on every interface.
    address, is_host = rank_info.address, rank_info.rank == 0
    listening = socket.create_server(address).detach() if rank_info.single_node and is_host else None
    return TCPStore(*address, rank_info.ranks, is_host, timeout, master_listen_fd=listening)


def _handshake(store: Store, rank_info: RankInfo, seconds: float) -> tuple[Store, int]:
    """torchrun keeps its store across restarts, so a rank trusts only the reply to a nonce of its own."""
    nonce, deadline, pause = uuid4().hex, time.monotonic() + seconds, 0.01
    greeting = f"{nonce} {node_name()}"
    if rank_info.rank == 0:
        store.set("plait/attempt", nonce)
        others = [
            each.decode() for each in store.multi_get([f"{nonce}/{at}" for at in range(1, rank_info.ranks)])
        ]
        nonces, nodes = zip(*(each.split(" ", 1) for each in (greeting, *others)), strict=True)
        for each, number in zip(nonces, number_by_node(nodes), strict=True):
            store.set(each, f"{nonce} {number}")
    greeted = nonce
    while not store.check([nonce]):
        if time.monotonic() > deadline:
            raise TimeoutError("rank 0 does not answer")
        if store.check(["plait/attempt"]) and (attempt := store.get("plait/attempt").decode()) != greeted:
            store.set(f"{attempt}/{rank_info.rank}", greeting)
            greeted = attempt
        time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE_S * min(1.0, rank_info.ranks / 64)))
    attempt, own = store.get(nonce).decode().split()
    return PrefixStore(attempt, store), int(own)
