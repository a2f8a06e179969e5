"""Which pods may get a request: for the gateway, the picker, scores and the dashboard alike."""

from collections.abc import Iterable

from ..scheduling.scheduler import Target
from .engine import Engine
from .outliers import RECENT_WEIGHT
from .pod import Pod


def eligible(
    pods: Iterable[Pod], now: float, context: int = 0, *, is_retry: bool = False
) -> list[Target]:
    """The targets of those pods for a request that takes `context` tokens, its reply included.

    An engine that has fallen silent is the last choice, even if it may be in a long prefill. A
    retry keeps away from engines that have failed lately, which look idle and would draw it.
    """
    targets = in_service(pods, now, context, is_retry=is_retry)
    targets = [each for each in targets if not engine_of(each).progress.is_silent] or targets
    if not (is_retry and targets):
        return targets
    rates = [engine_of(target).outcomes.recent_failures for target in targets]
    most = 2 * min(rates) + RECENT_WEIGHT / 2
    return [target for target, rate in zip(targets, rates, strict=True) if rate <= most]


def in_service(
    pods: Iterable[Pod], now: float, context: int = 0, *, is_retry: bool = False
) -> list[Target]:
    """The targets that `eligible` chooses from, which are shown as healthy.

    One that is down or asleep never is. One that is ejected or has stalled is only if no other is
    left, so that a wrong verdict cannot stop a model, and no retry goes to one that has stalled.
    Prefill pods need no such exception, as decode pods can do without them.
    """
    present = [
        target
        for pod in pods
        if pod.healthy
        for rank, target in pod.targets.items()
        if pod.engines[rank].is_present
    ]
    # If it fits nowhere, the roomiest pod says so in its own words.
    needed = min(context, max((target.owner.max_model_len for target in present), default=0))
    fitting = [target for target in present if target.owner.max_model_len >= needed]
    running = [target for target in fitting if not engine_of(target).progress.is_stalled]
    sound = [target for target in running if not engine_of(target).outcomes.is_ejected(now)]
    rest = running or ([] if is_retry else fitting)
    return sound or [target for target in rest if not target.owner.only_prefills]


def engine_of(target: Target) -> Engine:
    pod: Pod = target.owner
    return pod.engines[target.dp_rank]
