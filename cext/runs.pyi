from typing import Any

from .holders import Holders

def held_runs(
    holders: Holders, seat: int, prompt: Any, rule: Any, medium: int, lookahead: int
) -> list[tuple[int, int]]: ...
