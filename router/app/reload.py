"""Taking over new settings while the gateway runs."""

import logging
from collections.abc import Sequence
from typing import Protocol

from starlette.datastructures import State

from ...config import ConfigError, Settings

log = logging.getLogger(__name__)

RELOADED = (
    "pods",
    "pod_api_key",
    "medium_weights",
    "tenants",
    "tenant_header",
    "aliases",
    "cache_secret",
)
# A file that is half written has lost keys. Without these, it would empty or open the gateway.
_EMPTY = {"pods": "[]", "tenants": "{}"}


class Configurable(Protocol):
    def configure(self, settings: Settings) -> None:
        """Take over the settings. They have been validated, so this does not fail."""


class Reloader:
    def __init__(self, settings: Settings, state: State, parts: Sequence[Configurable]) -> None:
        self._settings, self._state, self._parts = settings, state, parts

    async def reload(self, settings: Settings) -> None:
        """Take over the settings in `RELOADED`. Pods that were posted stay."""
        old, fleet = self._settings, self._state.fleet
        for key, value in old:
            if key in _EMPTY and value and key not in settings.model_fields_set:
                fix = f"to remove them all, write `{key}: {_EMPTY[key]}`"
                raise ConfigError(f"the settings have no `{key}`; {fix}")
        self._settings = old.model_copy(update={k: v for k, v in settings if k in RELOADED})
        self._state.indexer.set_weights(settings.medium_weights)
        for part in self._parts:
            part.configure(self._settings)
        await fleet.replace(old.pods, settings.pods, settings.pod_api_key)
        for key, value in settings:
            if value != getattr(self._settings, key):
                log.warning("a new `%s` takes effect only after a restart", key)
        log.info("reloaded the settings; there are %d pods", len(fleet.pods))
