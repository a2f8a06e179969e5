from array import array
from collections.abc import Callable
from typing import Protocol, overload

CAPACITY_BYTES: int

class _Tokenizer(Protocol):
    @property
    def split(self) -> Callable[[str], list[str]]: ...
    def token_ids(self, text: str) -> array[int]: ...

class TokenCache:
    def __init__(self, capacity_bytes: int = ...) -> None: ...
    def describe(self) -> dict[str, int]: ...
    @overload
    def encode(self, tokenizer: _Tokenizer, text: str, salt: str | None) -> array[int]: ...
    @overload
    def encode(
        self, tokenizer: _Tokenizer, text: str, salt: str | None, max_new: int
    ) -> array[int] | None: ...
