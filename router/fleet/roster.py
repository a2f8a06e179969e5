"""The changes that operators make over REST, which a state folder keeps across a restart."""

import asyncio
import logging
from collections.abc import Iterable
from pathlib import Path

from ...config import PodConfig
from ..net.errors import ApiError
from . import roster_file
from .fleet import Fleet
from .pod import Pod

log = logging.getLogger(__name__)


class Roster:
    """The posted pods and the cordons. A change is saved first, and is not made if that fails."""

    def __init__(self, fleet: Fleet, folder: Path | None) -> None:
        """With no `folder`, nothing is saved."""
        self._fleet = fleet
        self._file = folder / roster_file.NAME if folder else None
        self._posted: dict[str, PodConfig] = {}
        self._changing = asyncio.Lock()

    async def restore(self) -> list[Pod]:
        """Take over what was saved, and return the pods that it adds. Raises `ConfigError`."""
        if self._file is None:
            return []
        saved = roster_file.read(self._file)
        for name in saved.cordoned:
            self._fleet.set_cordon(name, True)
        self._posted = {config.name: config for config in saved.pods}
        await self.give_up(self._fleet.pods)
        return [self._fleet.add(config) for config in self._posted.values()]

    async def add(self, config: PodConfig) -> Pod:
        async with self._changing:
            self._fleet.check_free(config.name)
            await self._save(self._posted | {config.name: config}, self._fleet.cordoned)
            pod = self._fleet.add(config)
            self._posted[config.name] = config
            return pod

    async def remove(self, name: str) -> None:
        """Remove a pod and lift its cordon, so that its name is as good as new."""
        async with self._changing:
            self._fleet.named(name)
            posted = {other: config for other, config in self._posted.items() if other != name}
            await self._save(posted, self._fleet.cordoned - {name})
            self._posted = posted
            self._fleet.set_cordon(name, False)
            self._fleet.remove(name)

    async def set_cordon(self, name: str, is_cordoned: bool) -> None:
        """A name that has a cordon is known, even while its pod is away."""
        async with self._changing:
            cordoned = self._fleet.cordoned
            if name not in cordoned:
                self._fleet.named(name)
            await self._save(self._posted, cordoned | {name} if is_cordoned else cordoned - {name})
            self._fleet.set_cordon(name, is_cordoned)

    async def give_up(self, names: Iterable[str]) -> None:
        """Forget the posted pods of those names, which the settings now have."""
        async with self._changing:
            taken = self._posted.keys() & names
            posted = {name: config for name, config in self._posted.items() if name not in taken}
            for name in sorted(taken):
                log.info("pod %s: the settings now have it, in place of the posted one", name)
            try:
                await self._save(posted, self._fleet.cordoned)
            except ApiError as error:
                log.warning("%s", error)
            self._posted = posted

    async def _save(self, posted: dict[str, PodConfig], cordoned: set[str]) -> None:
        if self._file is None or (posted, cordoned) == (self._posted, self._fleet.cordoned):
            return
        saved = roster_file.Saved(pods=list(posted.values()), cordoned=sorted(cordoned))
        try:
            await asyncio.to_thread(roster_file.write, self._file, saved)
        except OSError as error:
            said = f"cannot write {self._file}, so it stays as it was: {error.strerror}"
            raise ApiError(507, said, "not_saved") from None
