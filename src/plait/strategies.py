"""The strategies that `parallel.strategy` can name: plait's own, and those that packages register."""

from functools import cache
from importlib.metadata import entry_points

from plait.core.errors import PlaitError
from plait.core.strategy import Strategy

__all__ = ["Strategy", "find_strategy", "strategy_names"]

ENTRY_POINTS = "plait.strategies"

# The columns are name, placement, assignment and order.
AUTO = Strategy("auto", "nested", "joint", "bubble_filling")
MONOLITHIC = Strategy("monolithic", "chained", "round_robin", "1f1b", overlap=False)
DISTTRAIN = Strategy("disttrain", "separate", "per_sample", "reordered_1f1b")
ORCHMLLM = Strategy("orchmllm", "replicated", "per_phase", "phase_by_phase")
OPTIMUS = Strategy("optimus", "nested", "round_robin", "encoder_pipelines", overlap=False)
_OWN = {each.name: each for each in (AUTO, MONOLITHIC, DISTTRAIN, ORCHMLLM, OPTIMUS)}


def strategy_names() -> tuple[str, ...]:
    return tuple(dict.fromkeys([*_OWN, *sorted(entry_points(group=ENTRY_POINTS).names)]))


@cache
def find_strategy(name: str) -> Strategy:
    """Returns the strategy of this name. A registered one cannot replace one of plait's own."""
    if name in _OWN:
        return _OWN[name]
    if not (point := next(iter(entry_points(group=ENTRY_POINTS, name=name)), None)):
        raise PlaitError(f"there is no strategy {name}; use one of {', '.join(strategy_names())}")
    try:
        strategy = point.load()
    except (ImportError, AttributeError) as error:
        raise PlaitError(f"the strategy {name} cannot be imported from {point.value} ({error})") from error
    if not (isinstance(strategy, Strategy) and strategy.name == name):
        raise PlaitError(f"{point.value} is not a plait.strategies.Strategy with the name {name}")
    return strategy
