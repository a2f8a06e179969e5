"""A gateway that stands still at the moment where a replay stopped."""

import math
from typing import Any

from ...config import PodConfig, Settings
from ...indexer.events.subscriber import Subscription
from ...router.app.gateway import Gateway
from ...router.net.errors import ApiError
from ...router.net.upstream import Pool
from ...router.scheduling.scheduler import Target
from .player import Player


class PastGateway(Gateway):
    def __init__(self, settings: Settings, player: Player, pool: Pool, admin_key: str) -> None:
        super().__init__(settings, pool, admin_key, index=player.publishers.index)
        self.monitor.activity, self._now = player.activity, player.now
        for name, logged in player.publishers.pods.items():
            if not logged.ranks:
                continue
            # With neither `url` nor `events`, it opens no socket.
            pod = self.fleet.add(PodConfig.model_construct(name=name, model=logged.model))
            if tier := player.publishers.tiers.get(logged.tier or ""):
                self.fleet.tiers.show(pod, Subscription(tier.cache.name, None, tier))
            pod.targets.clear()
            for dp_rank, rank in sorted(logged.ranks.items()):
                pod.targets[dp_rank] = Target(name, dp_rank, logged.model, rank.stream.cache, pod)
                pod.audits[dp_rank] = rank.audit
                pod.feeds[dp_rank] = Subscription("the log", None, rank.stream)
                pod.engines[dp_rank].connected_at = math.inf  # no time passes here
            pod.on_change()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"replay": {"t": self._now}}

    def history(self) -> dict[str, Any]:
        return self.monitor.activity.history(self._now)

    def check_is_live(self) -> None:
        raise ApiError(409, "this is the replay of a log, which only answers questions", "replay")
