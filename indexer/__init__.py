"""The prefix index, and the subscriber that feeds it from the pods' sockets."""

from ..cext.lookup import Hit
from .cache import PodCache
from .index import PrefixIndex
from .sent import Prompt

__all__ = ["Hit", "PodCache", "PrefixIndex", "Prompt"]
