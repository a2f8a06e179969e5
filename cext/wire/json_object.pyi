from typing import Any

def parse_object(
    text: bytes, max_bytes: int, ids_in: str | None = None
) -> dict[str, Any] | None: ...
