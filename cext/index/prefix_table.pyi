from typing import final

@final
class PrefixTable:
    def __init__(self, seed: int) -> None: ...
