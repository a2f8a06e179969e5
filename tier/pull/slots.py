"""What both ends of a pull work out from its slots."""

from collections.abc import Iterable

import xxhash

from ..protocol import Slot, TierError
from .transfer_engine import Copy


def checksum(pool: memoryview, slots: Iterable[Slot]) -> bytes:
    state = xxhash.xxh3_64()
    for at, length in (span for slot in slots for span in slot):
        state.update(pool[at : at + length])
    return state.digest()


def copies(own: list[Slot], own_pool: int, theirs: list[Slot], their_pool: int) -> list[Copy]:
    """Return the fewest copies that fill `own`, in order. The pools are addresses."""
    if list(map(_length, own)) != list(map(_length, theirs)):
        raise TierError("its slots have other sizes than ours")
    found: list[Copy] = []
    sources = (span for slot in theirs for span in slot)
    source = available = 0
    for target, missing in (span for slot in own for span in slot):
        while missing:
            while available <= 0:
                source, available = next(sources)
            length = min(missing, available)
            _append(found, Copy(own_pool + target, their_pool + source, length))
            target, missing = target + length, missing - length
            source, available = source + length, available - length
    return found


def _append(found: list[Copy], copy: Copy) -> None:
    local, remote, length = found[-1] if found else (0, 0, 0)
    if found and (local + length, remote + length) == (copy.local, copy.remote):
        found[-1] = Copy(local, remote, length + copy.length)
    else:
        found.append(copy)


def _length(slot: Slot) -> int:
    return sum([length for _, length in slot])
