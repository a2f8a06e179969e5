"""Settings: what they are, and how flags, variables and the YAML file combine into them."""

from . import addresses
from .loading import ConfigError, describe_errors, load_settings
from .settings import GroupConfig, MediumWeights, ModelConfig, PodConfig, Settings

__all__ = [
    "ConfigError",
    "GroupConfig",
    "MediumWeights",
    "ModelConfig",
    "PodConfig",
    "Settings",
    "addresses",
    "describe_errors",
    "load_settings",
]
