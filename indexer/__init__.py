"""The prefix index, and the subscriber that keeps it current from the pods' KV events."""

from ..cext.index.native import Hit
from .core.cache import PodCache
from .core.index import PrefixIndex
from .core.recent_prompts import Prompt

__all__ = ["Hit", "PodCache", "PrefixIndex", "Prompt"]
