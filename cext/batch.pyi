KIND_NAMES: tuple[str, ...]
MAX_EVENTS: int
MAX_PAYLOAD_BYTES: int

def read_batch(payload: bytes) -> list[dict[str, object]] | None: ...
