"""What a request's code may ask of the `Fleet`, which may be in another process."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from ..engines.models import ModelInfo, PodAddress


class KeyedPods(NamedTuple):
    """One base model's pods, by whether they ask their clients for a key."""

    keyed: list[PodAddress]
    askable: list[PodAddress]  # of those
    keyless: list[PodAddress]
    names: frozenset[str]  # of all its pods
    key: bytes | None  # kvfold's own `Authorization`, if most of them take it


class FleetView(Protocol):
    async def resolve(self, name: object) -> ModelInfo:
        """The model that a body's `model` means. As with vLLM, a lone model need not be named."""

    def by_key(self) -> dict[str | None, KeyedPods]:
        """By base model, or empty if no pod needs a key. None is for pods that name no model."""

    def has_keys(self) -> bool:
        """Whether any pod has a key, by the settings or by its own word."""

    def addresses(self) -> list[PodAddress]:
        """Those of the healthy pods."""

    async def served(self, models: Collection[str], pod: str | None = None) -> list[str]:
        """The models, of those, that the named pod has, or else that any pod can take now."""
