"""Defines the settings, and merges flags, variables and the YAML file into them."""

from .loading import ConfigError, load_settings
from .settings import GroupConfig, MediumWeights, ModelConfig, PodConfig, Settings
from .tenants import TenantConfig

__all__ = [
    "ConfigError",
    "GroupConfig",
    "MediumWeights",
    "ModelConfig",
    "PodConfig",
    "Settings",
    "TenantConfig",
    "load_settings",
]
