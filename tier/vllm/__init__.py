"""The tier's connector for vLLM 0.32 to 0.35."""

from .connector import KvfoldConnector

__all__ = ["KvfoldConnector"]
