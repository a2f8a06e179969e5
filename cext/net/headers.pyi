from collections.abc import Sequence

_Header = tuple[bytes, bytes]

def without(
    headers: Sequence[_Header], names: frozenset[bytes], prefix: bytes | None = None
) -> list[_Header]: ...
def message(start_line: bytes, headers: list[_Header], body: bytes) -> bytes: ...
