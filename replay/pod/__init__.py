"""A simulated vLLM server."""

from .server import SimulatedPod

__all__ = ["SimulatedPod"]
