"""The prefix index, and the subscriber that feeds it from the pods' sockets."""

from ..cext.index.native import Hit
from .core.cache import PodCache
from .core.index import PrefixIndex
from .core.recent_prompts import Prompt

__all__ = ["Hit", "PodCache", "PrefixIndex", "Prompt"]
