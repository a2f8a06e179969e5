"""The score request and reply, shared by the REST API and by replay."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from ..indexer import Prompt
from .policy import Offer, Quote, Target

_Unsigned = Annotated[int, Field(ge=0, lt=2**32)]


class Image(BaseModel):
    model_config = ConfigDict(strict=True)

    hash: str = Field(description="The identifier that the engine gives the item")
    offset: _Unsigned = Field(description="The position of its first placeholder token")
    length: _Unsigned | None = None


class ScoreRequest(BaseModel):
    """Token ids to score. The body of a chat or completions request may be sent instead."""

    model_config = ConfigDict(strict=True)

    model: str | None = None
    tokens: list[_Unsigned] = Field(fail_fast=True)
    lora_name: str | None = None
    cache_salt: str | None = None
    mm: list[Image] | None = None


def score_reply(
    quote: Quote,
    is_usable: Callable[[Target], bool] = lambda _: True,
    explain: Sequence[Prompt] | None = None,
) -> dict[str, Any]:
    """The best usable pod first, then every other one with a hit. `explain` is the prompts."""
    best = quote.best(is_usable)
    others = [offer for offer in quote.with_hits() if not best or offer.target is not best.target]
    reply: dict[str, Any] = {
        "best": best.target.name if best else None,
        "prompt_tokens": quote.prompt_tokens,
        "pods": [_entry(offer, explain) for offer in ([best, *others] if best else others)],
    }
    if explain is not None:
        reply["prompts"] = [list(prompt.tokens) for prompt in explain]
    return reply


def _entry(offer: Offer, explain: Sequence[Prompt] | None) -> dict[str, Any]:
    entry = {
        "pod": offer.target.name,
        "dp_rank": offer.target.dp_rank,
        "hit_tokens": offer.hit_tokens,
        "by_medium": offer.by_medium,
        "score": round(offer.score, 6),
    }
    if explain is not None:
        cache = offer.target.cache
        entry["cost"] = {term: round(cost) for term, cost in offer.cost._asdict().items()}
        entry["ended_by_group"] = (
            cache.group_that_ends_hit(explain[0]) if cache and explain else None
        )
    return entry
