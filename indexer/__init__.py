"""The prefix index, and the subscriber that feeds it from the pods' sockets."""

from ..cext.lookup import Hit
from .cache import PodCache
from .index import PrefixIndex
from .keeper import Keeper
from .recorder import Recorder
from .recovery import History, Stream
from .sent import Prompt, Sent
from .subscriber import Feed, Subscriber
from .tier import TierCache

__all__ = [
    "Feed",
    "History",
    "Hit",
    "Keeper",
    "PodCache",
    "PrefixIndex",
    "Prompt",
    "Recorder",
    "Sent",
    "Stream",
    "Subscriber",
    "TierCache",
]
