from typing import Any

from .prefix_table import PrefixTable

def held_runs(
    holders: PrefixTable, seat: int, prompt: Any, rule: Any, medium: int, lookahead: int
) -> list[tuple[int, int]]: ...
