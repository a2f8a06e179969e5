"""What a tenant's request asks of the fleet, and the work that it is charged."""

from dataclasses import dataclass
from typing import NamedTuple

from ...cext.cost.load import work
from ...cext.cost.prefixes import Prefixes
from . import constants


class Used(NamedTuple):
    """What an attempt took, as far as its reply has shown. What is unknown is None."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


@dataclass(eq=False, slots=True)
class Claim:
    tenant: str
    weight: float
    prefixes: Prefixes
    prompt_tokens: int
    max_reply_tokens: int | None = None  # of each sequence
    sequences: int = 1
    prompts: int = 1  # among which `prompt_tokens` and `sequences` are divided
    is_prefilled: bool = False  # on another pod, which was charged for that

    # Estimates, which change until it is sent.
    cached_tokens: int = 0
    reply_tokens: float = 0.0  # of each sequence
    work: float = 0.0
    sent_at: float | None = None

    def work_for(self, prompt: int, cached: int, output: float) -> float:
        """The work of so many tokens. `output` is that of all sequences."""
        cached = min(cached, prompt)
        prefill = work(cached, prompt, constants.ATTENTION_TOKENS) + constants.CACHED_WORK * cached
        reply = self.sequences * reply_work(prompt / self.prompts, output / self.sequences)
        return reply if self.is_prefilled else prefill + reply


def reply_work(prompt_tokens: float, reply_tokens: float) -> float:
    end = prompt_tokens + reply_tokens
    return constants.OUTPUT_WORK * work(prompt_tokens, end, constants.ATTENTION_TOKENS)
