"""Session affinity: a conversation's pod, for when the index cannot tell. No I/O and no clock."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from . import constants
from .target import Target


class Affinity:
    """Remembers where the index sent a conversation, in case a later turn has no token ids."""

    def __init__(self) -> None:
        self._last: OrderedDict[bytes, tuple[str, int]] = OrderedDict()

    def remember(self, conversation: bytes, target: Target) -> None:
        self._last[conversation] = target.key
        self._last.move_to_end(conversation)
        if len(self._last) > constants.MAX_CONVERSATIONS:
            self._last.popitem(last=False)

    def recall(self, conversation: bytes, targets: Sequence[Target]) -> Target | None:
        """The target that was remembered for the conversation, if it is among these."""
        if (last := self._last.get(conversation)) is None:
            return None
        self._last.move_to_end(conversation)
        return next((each for each in targets if each.key == last), None)


def hashed_target(conversation: bytes, targets: Sequence[Target]) -> Target:
    """Rendezvous hashing: every process agrees, and a lost pod moves only its own chats."""

    def draw(target: Target) -> bytes:
        name = ascii(target.key).encode()
        return hashlib.blake2b(conversation + name).digest()

    return max(targets, key=draw)
