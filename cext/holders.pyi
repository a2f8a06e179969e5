from typing import final

@final
class Holders:
    def __init__(self, seed: int) -> None: ...
