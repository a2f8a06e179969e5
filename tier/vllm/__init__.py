"""The tier's connector for vLLM."""

from .release import connector_class

KvfoldConnector = connector_class()

__all__ = ["KvfoldConnector"]
