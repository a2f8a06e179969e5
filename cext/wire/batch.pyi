KIND_NAMES: tuple[str, ...]
MAX_EVENTS: int
MAX_PAYLOAD_BYTES: int
