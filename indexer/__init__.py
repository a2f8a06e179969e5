"""The prefix index, and the subscriber that feeds it from the pods' sockets."""

from ..cext.lookup import Hit
from .index import PodCache, PrefixIndex, Prompt
from .recovery import History, Stream
from .subscriber import Feed, Subscriber

__all__ = ["Feed", "History", "Hit", "PodCache", "PrefixIndex", "Prompt", "Stream", "Subscriber"]
