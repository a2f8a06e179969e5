"""Taking over new settings while the gateway runs: all of them, or none."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

from pydantic import ValidationError

from ...config import ConfigError, Settings
from ...config.loading import describe_errors
from ..api.status import ReloadStatus

log = logging.getLogger(__name__)

RELOADED = (
    *("pods", "pod_api_key", "pod_ca", "medium_weights", "local_prefill_tokens"),
    *("tenants", "tenant_header", "aliases", "cache_secret", "admin_key"),
    *("max_hold_s", "max_held_requests", "max_body_bytes", "max_buffered_bytes"),
    *("reply_timeout_s", "client_timeout_s", "drain_s", "log_format", "log_requests"),
    *("tls_cert", "tls_key", "picker_tls_cert", "picker_tls_key", "picker_ca"),
)
# A file that is half written has lost keys. Without these, it would empty or open the gateway.
_EMPTY = {"pods": "[]", "tenants": "{}"}
# A listener's TLS is on or off for good. So these stay as they are if the first comes or goes.
_LISTENERS = (
    ("tls_cert", "tls_key"),
    ("picker_tls_cert", "picker_tls_key", "picker_ca"),
    ("picker_ca",),
)

# Runs in a thread, changes nothing, and may raise `ConfigError`. What it returns makes the change.
Step = Callable[[Settings], Callable[[], None]]
FollowUp = Callable[[Settings, Settings], Awaitable[None]]  # gets the old settings, and the new


class Configurable(Protocol):
    def configure(self, settings: Settings) -> None:
        """Take over the settings. They have been validated, so this does not fail."""


class Reloader:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.steps: list[Step] = []
        self.parts: list[Configurable] = []
        self.follow_ups: list[FollowUp] = []
        self.status = ReloadStatus()
        self.count_pods: Callable[[], int] = int
        self._applying = asyncio.Lock()

    async def reload_from(self, load: Callable[[], Settings]) -> None:
        """Reload what `load` returns. A failure goes to the log and to `status`."""
        problem = None
        try:
            await self.reload(await asyncio.to_thread(load))
        except ConfigError as error:
            log.error("nothing was reloaded: %s", problem := str(error))
        except Exception:
            log.exception(problem := "the settings could not be reloaded")
        self.status = ReloadStatus(problem, self.status.failures + bool(problem))

    async def reload(self, settings: Settings) -> None:
        """Take over the settings in `RELOADED`, or raise `ConfigError`. Posted pods stay."""
        await self.apply(new := _merged(self.settings, settings))
        for key, value in settings:
            if value != getattr(new, key):
                log.warning("a new `%s` takes effect only after a restart", key)
        log.info("reloaded the settings; there are %d pods", self.count_pods())

    async def apply(self, new: Settings) -> None:
        """Take over settings that differ only in `RELOADED`, or raise `ConfigError`."""
        async with self._applying:
            commits = [await asyncio.to_thread(step, new) for step in self.steps]
            old, self.settings = self.settings, new
            for commit in commits:
                commit()
            for part in self.parts:
                part.configure(new)
            for follow_up in self.follow_ups:
                await follow_up(old, new)


def _merged(old: Settings, new: Settings) -> Settings:
    """The old settings, with what can be taken of the new ones."""
    for key, value in old:
        if key in _EMPTY and value and key not in new.model_fields_set:
            fix = f"to remove them all, write `{key}: {_EMPTY[key]}`"
            raise ConfigError(f"the settings have no `{key}`; {fix}")
    kept = set() if new.admin_key else {"admin_key"}  # without one, local callers may read
    for keys in _LISTENERS:
        if bool(getattr(old, keys[0])) != bool(getattr(new, keys[0])):
            kept.update(keys)
    merged = old.model_copy(update={k: v for k, v in new if k in RELOADED and k not in kept})
    try:
        Settings.model_validate(dict(merged))
    except ValidationError as error:
        cause = describe_errors(error.errors())
        raise ConfigError(f"with the settings that only a restart changes, {cause}") from None
    return merged
