"""The terms of a cost, in units of prefill work."""

from typing import NamedTuple


class Cost(NamedTuple):
    backlog: float = 0  # prefill that is ahead of this request
    prefill: float = 0  # its own, with the loading of its hit
    recompute: float = 0  # for a second copy of what is cached; negative for a hot prefix
    sharing: float = 0  # with the requests that run there
    memory: float = 0  # the wait for room, if they leave too little free

    def rounded(self) -> dict[str, int]:
        return dict(zip(self._fields, map(round, self), strict=True))
