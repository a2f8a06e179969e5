"""The cache tier that a node's pods share. Only `kvfold.tier.vllm` needs torch and vLLM."""

from .client import Client, Piece
from .layout import Group, Layout, Namespace
from .pages import HostPages, Region
from .protocol import Content, Found, TierError

__all__ = [
    "Client",
    "Content",
    "Found",
    "Group",
    "HostPages",
    "Layout",
    "Namespace",
    "Piece",
    "Region",
    "TierError",
]
