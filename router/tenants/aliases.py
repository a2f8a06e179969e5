"""Other names for models, which may split their traffic between several."""

import math
from collections.abc import Mapping
from typing import Any

from blake3 import blake3

from ...config import Settings
from .tenants import Tenant


class Aliases:
    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.splits = settings.aliases

    def models_of(self, name: object, tenant: Tenant | None) -> Mapping[str, float]:
        """Return an alias's models that the tenant may use, with their weights. Else nothing."""
        split = self.splits.get(name, {}) if isinstance(name, str) else {}
        if tenant is None or tenant.may_use(name):
            return split
        allowed = {model: weight for model, weight in split.items() if tenant.may_use(model)}
        return allowed if any(allowed.values()) else {}

    def listed_with(
        self, cards: Mapping[str, dict[str, Any]], tenant: Tenant | None
    ) -> dict[str, dict[str, Any]]:
        """Return the entries of /v1/models that the tenant may use, and one for each alias."""
        listed = {name: card for name, card in cards.items() if not tenant or tenant.may_use(name)}
        for alias in self.splits:
            split = self.models_of(alias, tenant)
            if served := [model for model in split if split[model] and model in cards]:
                listed[alias] = cards[max(served, key=split.__getitem__)] | {"id": alias}
                lengths = [cards[model].get("max_model_len") for model in served]
                if stated := [length for length in lengths if isinstance(length, int)]:
                    listed[alias]["max_model_len"] = min(stated)
        return listed


def choose(weights: Mapping[str, float], conversation: bytes) -> str:
    """Return the conversation's model, by weighted rendezvous hashing.

    Every replica agrees, and a change of one weight moves only the conversations that must move.
    """

    def score(model: str) -> float:
        digest = blake3(conversation + model.encode(errors="surrogatepass")).digest(6)
        return weights[model] / -math.log((int.from_bytes(digest) + 0.5) / 2**48)

    return max(weights, key=score)
