from array import array
from typing import Any, Final, final

@final
class PromptHasher:
    def __init__(self, seed: int) -> None: ...
    def hashes(self, prompt: Any, block_size: int, lookahead: int = 0) -> array[int]: ...

@final
class Run:
    start: Final[int]
    stop: Final[int]
    distance: Final[int]
    time: Final[float]
    source: Final[int]
    uses: Final[int]

@final
class BlockHistory:
    def __init__(self, max_blocks: int) -> None: ...
    has_forgotten: Final[bool]
    remembered_tokens: Final[int]
    def longest(self, hashes: array[int], model: str) -> int: ...
    def uses(self, prefix_hash: int, model: str) -> int: ...
    def use(
        self,
        hashes: array[int],
        model: str,
        block_size: int,
        now: float = 0,
        source: int = 0,
        ids: array[int] | None = None,
    ) -> list[Run]: ...
