"""Predictions against the engine's own answers, one for each pod that a query observed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...decoder.records import Observed

KEPT_MISMATCHES = 10


class PredictedHit(NamedTuple):
    pod: str = ""
    dp_rank: int = 0
    hit_tokens: int = 0
    gpu_tokens: int = 0


@dataclass
class Tally:
    exact: int = 0
    over: int = 0
    under: int = 0
    predicted_tokens: int = 0
    observed_tokens: int = 0
    examples: list[str] = field(default_factory=list)

    @property
    def answers(self) -> int:
        return self.exact + self.over + self.under

    def add(self, what: str, predicted: PredictedHit, observed: Observed) -> None:
        if observed.hit_tokens is not None:
            self.predicted_tokens += predicted.hit_tokens
            self.observed_tokens += observed.hit_tokens
        pairs = {
            "hit_tokens": (predicted.hit_tokens, observed.hit_tokens),
            "gpu_tokens": (predicted.gpu_tokens, observed.gpu_tokens),
        }
        for name, (ours, theirs) in pairs.items():
            if theirs is not None and ours != theirs:
                self.over += ours > theirs
                self.under += ours < theirs
                if len(self.examples) < KEPT_MISMATCHES:
                    self.examples.append(f"{what}: predicted {name} {ours}, observed {theirs}")
                return
        self.exact += any(theirs is not None for _, theirs in pairs.values())
