from collections.abc import Iterable
from typing import final

from typing_extensions import Buffer

@final
class Pager:
    def __init__(self, regions: Iterable[tuple[Buffer, int, int, int]], blocks: int) -> None: ...
    @property
    def page_bytes(self) -> int: ...
    def copy(
        self,
        blocks: Iterable[int | None],
        pool: Buffer,
        spans: Iterable[tuple[int, int]],
        to_pool: bool,
    ) -> None: ...
