"""The names by which the gateway speaks of hits and costs. cext/cost/ does the arithmetic."""

from collections.abc import Callable, Sequence

from ...cext.cost.native import Candidate, HitSum, Lookup
from ...cext.cost.terms import Cost
from ...indexer import Hit, Prompt

__all__ = ["NO_HIT", "Candidate", "Cost", "FindHits", "Lookup"]

FindHits = Callable[[str, Prompt], Sequence[Hit]]  # by base model
NO_HIT = HitSum()
