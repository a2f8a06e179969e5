from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, TypeVar, final

_Prompt = TypeVar("_Prompt")

@final
class PrefixTable:
    def __init__(self, seed: int) -> None: ...

@final
class IndexWriter:
    def __init__(self, table: PrefixTable, slot: int, cap: int, sends_all_keys: bool) -> None: ...
    keeps_stores: bool
    layout_version: Final[int]
    clock: Final[int]
    events: Final[int]
    stored: Final[int]
    removed: Final[int]
    orphans: Final[int]
    ignored: Final[int]
    dropped: Final[int]
    def apply(
        self,
        payloads: list[bytes],
        locate: Callable[[bytes, int], Iterable[tuple[_Prompt, int]]] | None = None,
    ) -> tuple[int, list[tuple[int, _Prompt, int]] | None]: ...
    def take_stores(self) -> tuple[array[int], int, int]: ...
    def assume_cached(
        self, known_key: int | None, prompt: Any, group: int, start: int, stop: int
    ) -> None: ...
    def known_blocks(
        self, prompts: Iterable[tuple[Any, int]], lookahead: int
    ) -> list[int | None]: ...
    def invalidate(self, ranges: Iterable[tuple[Any, int, int, int, int, int]]) -> None: ...
    def clear(self, keep_layout: bool) -> None: ...
    def save(self) -> dict[str, Any]: ...
    def load(self, saved: dict[str, Any]) -> None: ...
    def layout(self) -> list[dict[str, Any]]: ...
    def copies(self) -> list[tuple[int, int, int]]: ...

@final
class Hit:
    pod: Final[Any]
    hit_tokens: Final[int]
    score: Final[float]
    in_pool: Final[int]
    by_medium: Final[dict[str, int]]
    def credited_to(
        self, pod: object, own: Hit | None, cpu_weight: float, storage_weight: float
    ) -> Hit: ...

@final
class LayoutGroup:
    def __init__(self, pods: dict[int, Any], media: Sequence[Any], lookahead: int) -> None: ...

def lookup(
    table: PrefixTable,
    layout_groups: Iterable[LayoutGroup],
    tokens: Sequence[int],
    adapter: str | None,
    salt: str | None,
    images: Iterable[tuple[str, int]],
    weights: Sequence[float],
) -> list[Hit]: ...
def cached_runs(
    table: PrefixTable, slot: int, prompt: Any, rule: Any, medium: int, lookahead: int
) -> list[tuple[int, int]]: ...
