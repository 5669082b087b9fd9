"""A program must drain under NCCL's rule. gloo forgives other orders, so a run on CPU proves nothing."""

from collections.abc import Sequence

from plait.core.errors import ProgramError
from plait.core.plan import Plan
from plait.core.program import AllToAll, Post, Program
from plait.simulator.play import play


def check_queues(program: Program, plan: Plan) -> None:
    play(program, plan, one_queue=True)
    posted = [[action.transfer for action in actions if isinstance(action, Post)] for actions in program]
    exchanges = [[transfer for transfer in each if isinstance(transfer, AllToAll)] for each in posted]
    for sides in zip(*exchanges, strict=True):
        _check_routes(sides)


def _check_routes(exchanges: Sequence[AllToAll]) -> None:
    sent, expected = {}, {}
    for rank, exchange in enumerate(exchanges):
        for route in (exchange.sends, exchange.receives):
            peers = [peer for peer, _ in route]
            if peers != sorted(set(peers)):
                raise ProgramError(f"rank {rank}: `{exchange}` does not list its peers once each, in order")
        sent.update({(rank, peer): items for peer, items in exchange.sends})
        expected.update({(peer, rank): items for peer, items in exchange.receives})
    for link in sorted(sent.keys() | expected.keys()):
        if sent.get(link) != expected.get(link):
            raise ProgramError(
                f"rank {link[0]} sends {exchanges[0].phase} items {list(sent.get(link, ()))} "
                f"to rank {link[1]}, which expects {list(expected.get(link, ()))}"
            )
