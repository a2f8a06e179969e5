"""Settings: what they are, and how flags, variables and the YAML file combine into them."""

from . import addresses
from .loading import ConfigError, describe_errors, load_settings
from .settings import (
    MAX_BLOCKS_PER_POD,
    MAX_DP_SIZE,
    GroupConfig,
    MediumWeights,
    ModelConfig,
    PodConfig,
    Settings,
)

__all__ = [
    "MAX_BLOCKS_PER_POD",
    "MAX_DP_SIZE",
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
