"""How long a step without a pipeline takes, worked out for all ranks at once from where its items are."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from plait.core.parts import BACKBONE, ENCODERS
from plait.core.shapes import Ints
from plait.cost.collectives import backbone_dp_seconds
from plait.schedule.assign.prices import Prices, Seconds


def span(prices: Prices, rank_of: Mapping[str, Ints], *, jointly: bool = False) -> float:
    """Unless `jointly` balanced, any item that travels makes every phase wait for its slowest rank."""
    batch, plan = prices.batch, prices.plan
    gather, reduce = backbone_dp_seconds(plan)

    def loads(name: str, values: Seconds | Ints) -> Seconds:
        return plan.phases[name].mesh.loads(rank_of[name], values)

    away = {name: rank_of[name] != rank_of[BACKBONE][items.sample] for name, items in batch.items.items()}
    in_step = not jointly and (plan.backbone.tp > 1 or any(each.any() for each in away.values()))
    lends = np.full(len(batch), in_step)
    for name, items in batch.items.items():
        away[name] |= in_step
        lends[items.sample[away[name]]] = True
    # Work before the first exchange, between the two, and after the second. The rest can run at any time.
    before, after, drawing, last = np.zeros((4, plan.ranks))
    between, rest = (loads(BACKBONE, prices.both(BACKBONE) * chosen) for chosen in (lends, ~lends))
    for name, items in batch.items.items():
        forward, backward, stays = prices.forward[name], prices.backward[name], ~away[name]
        if name in ENCODERS:
            guests = loads(name, items.tokens * away[name])[rank_of[name]]
            own = prices.per_sample(name, items.tokens * stays)[items.sample]
            backward = backward + prices.again(name, guests + own * stays, plan.held_tokens(name, batch))
            before += loads(name, forward * away[name])
            after += loads(name, backward * away[name])
            np.maximum.at(last, rank_of[BACKBONE], prices.per_sample(name, backward * stays))
        else:
            drawing += loads(name, (forward + backward) * away[name])
        between += loads(name, (forward + backward) * (stays & lends[items.sample]))
        rest += loads(name, (forward + backward) * (stays & ~lends[items.sample]))
    # The backbone's weights come beside the first encoding, and its gradients go beside the last.
    opened = np.maximum(before, gather - last / 2)
    lent = np.where(between > 0, opened.max(), opened) + between
    closing = np.maximum(after, reduce - last)
    own_way = lent + drawing + rest + closing
    return float(
        max(own_way.max(), lent.max() + drawing.max() + after.max() if after.any() or drawing.any() else 0)
    )


def idle_share(prices: Prices, rank_of: Mapping[str, Ints], *, jointly: bool) -> float:
    """The share of the ranks' time in which they are expected to wait for each other."""
    unlinked = replace(prices, plan=replace(prices.plan, links={}))
    seconds = span(unlinked, rank_of, jointly=jointly) * prices.plan.ranks
    return max(0.0, 1 - float(prices.of_samples().sum()) / seconds) if seconds else 0.0
