"""What pods say of their models, as plain data."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pydantic import BaseModel, ConfigDict


class ModelCard(BaseModel):
    """An entry of a pod's /v1/models."""

    model_config = ConfigDict(extra="allow")  # so that our /v1/models can pass it on whole

    id: str
    root: str | None = None  # the Hugging Face name or the folder that the pod loaded
    parent: str | None = None  # of an adapter: its base model


@dataclass(eq=False)
class PodAddress:
    """How to call a pod. A pod keeps the same one for its whole life, in each process."""

    name: str
    url: str  # empty if it has none
    authorization: str | None = None  # kvfold's own
    number: int = field(default_factory=itertools.count().__next__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same_address, (self.name, self.url, self.authorization, self.number)


_UNPICKLED = WeakValueDictionary[int, PodAddress]()


def _same_address(name: str, url: str, authorization: str | None, number: int) -> PodAddress:
    address = _UNPICKLED.setdefault(number, PodAddress(name, url, authorization, number))
    address.authorization = authorization
    return address


Authorization = Callable[[PodAddress], str | None]  # the header for a call to that pod


class ModelInfo(NamedTuple):
    """What is known of a request's `model` before a pod is chosen."""

    name: str  # of a model, or of an adapter
    base: str | None = None
    lora_name: str | None = None
    pods: tuple[PodAddress, ...] = ()  # the healthy ones that have a URL
    roots: tuple[str, ...] = ()  # the Hugging Face names or folders that healthy pods loaded
    max_model_len: int | None = None  # if all pods state the same
    engines: int = 0
    has_prefill_pods: bool = False
    cordoned: frozenset[PodAddress] = frozenset()  # of `pods`
