"""Post-balancing (OrchMLLM): split one phase's items among ranks so that the slowest finishes soonest.

Every rank solves the same problem alone and must get the same answer, so the solvers use integer costs,
break ties by id, and are limited by counts of steps, never by time.
"""

from plait.schedule.assign.solvers.solve import balance

__all__ = ["balance"]
