"""Which engines may get a request: for the proxy, scores and the dashboard alike."""

from collections.abc import Iterable

from .outliers import RECENT_WEIGHT
from .pod import Engine, Pod


def eligible(
    pods: Iterable[Pod],
    now: float,
    context: int = 0,
    *,
    is_retry: bool = False,
    is_owner: bool = False,
) -> list[Engine]:
    """The engines of those pods for a request that takes `context` tokens, its reply included.

    An engine that has fallen silent is the last choice, even if it may be in a long prefill. A
    retry keeps away from engines that have failed lately, which look idle and would draw it.
    A cordoned pod is left out, unless it `is_owner` of the stored response that the request needs.
    """
    pods = pods if is_owner else uncordoned(pods)
    engines = in_service(pods, now, context, is_retry=is_retry)
    engines = [each for each in engines if not each.progress.is_silent] or engines
    if not (is_retry and engines):
        return engines
    most = 2 * min(each.failure_stats.recent_failures for each in engines) + RECENT_WEIGHT / 2
    return [each for each in engines if each.failure_stats.recent_failures <= most]


def in_service(
    pods: Iterable[Pod], now: float, context: int = 0, *, is_retry: bool = False
) -> list[Engine]:
    """The engines that `eligible` chooses from.

    One that is down or asleep never is. One that is ejected or has stalled is only if no other is
    left, so that a wrong verdict cannot stop a model, and no retry goes to one that has stalled.
    Prefill pods need no such exception, as decode pods can do without them.
    """
    present = [each for each in engines_of(pods) if each.pod.healthy and each.is_present]
    # If it fits nowhere, the pod with the longest context says so in its own words.
    needed = min(context, max((each.pod.max_model_len for each in present), default=0))
    fitting = [each for each in present if each.pod.max_model_len >= needed]
    running = [each for each in fitting if not each.progress.is_stalled]
    sound = [each for each in running if not each.failure_stats.is_ejected(now)]
    rest = running or ([] if is_retry else fitting)
    return sound or [each for each in rest if not each.pod.only_prefills]


def scorable(pods: list[Pod], now: float, context: int = 0) -> frozenset[Engine]:
    """The engines that a score may name as the best: a prefill pod only if there is no other."""
    return frozenset(eligible([pod for pod in pods if not pod.only_prefills] or pods, now, context))


def shown_as_healthy(peers: list[Pod], now: float) -> set[Engine]:
    """The engines that are in service, or would be without their cordons."""
    cordoned = (each for each in in_service(peers, now) if each.pod.is_cordoned)
    return {*in_service(uncordoned(peers), now), *cordoned}


def uncordoned(pods: Iterable[Pod]) -> list[Pod]:
    return [pod for pod in pods if not pod.is_cordoned]


def engines_of(pods: Iterable[Pod]) -> list[Engine]:
    return [engine for pod in pods for engine in pod.engines.values()]
