"""A pod's load, capacity and progress, from the text of its /metrics."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

_FIGURES = {
    b"vllm:num_requests_running": "running",
    b"vllm:num_requests_waiting": "waiting",
    b"vllm:kv_cache_usage_perc": "used",
    b"vllm:gpu_cache_usage_perc": "used",  # before 0.9.2
    b"vllm:cache_config_info": "config",
    b"vllm:generation_tokens_total": "generated",
    b"vllm:engine_sleep_state": "awake",
    b"sglang:generation_tokens_total": "generated",
    b"sglang:realtime_tokens_total": "generated",  # the other counts only finished requests
    b"sglang:num_running_reqs": "running",
    b"sglang:num_queue_reqs": "waiting",
    b"sglang:token_usage": "used",
    b"sglang:max_total_num_tokens": "capacity",
}
# A page has some 600 lines, of which a full parser would spend milliseconds on the other 595.
_SAMPLE = re.compile(rb"\n(%b)(?:\{(.*)\})?[ \t]+(\S+)" % b"|".join(_FIGURES))
_NUMBER_LABEL = re.compile(rb'(?:^|,) ?(\w+)="(-?\d{1,12})"')
_LARGEST, _LARGEST_COUNTER = 1e12, 1e18


class Load(NamedTuple):
    """One reading of an engine's /metrics."""

    requests: int  # running and waiting
    waiting: int
    used_share: float | None = None  # of the KV cache, by running requests
    capacity_tokens: int | None = None
    generated_tokens: float | None = None  # so far
    is_asleep: bool = False


def loads_by_rank(page: bytes, ranks: int) -> dict[int, Load]:
    """Each rank's load, from the page of a pod with so many `ranks`. Odd samples are ignored."""
    figures: dict[int, dict[str, float]] = defaultdict(dict)
    for name, label_text, number in _SAMPLE.findall(b"\n" + page):
        labels = {key: int(value) for key, value in _NUMBER_LABEL.findall(label_text)}
        figure, value = _FIGURES[name], _number(number)
        if figure == "config":
            by_blocks = labels.get(b"num_gpu_blocks", 0) * labels.get(b"block_size", 0)
            figure, value = "all_blocks", by_blocks  # the one label that sums the ranks
            if b"kv_cache_size_tokens" in labels:
                figure, value = "capacity", labels[b"kv_cache_size_tokens"]
        is_wanted = b"priority" not in labels  # SGLang follows a total with one for each priority
        is_wanted &= figure != "awake" or b'sleep_state="awake"' in label_text
        if is_wanted and 0 <= value < (_LARGEST_COUNTER if figure == "generated" else _LARGEST):
            found = figures[labels.get(b"engine", labels.get(b"dp_rank", 0))]
            found[figure] = value + (found.get(figure, 0) if figure == "generated" else 0)
    ranks = max(ranks, len(figures))
    return {
        rank: Load(
            requests=int(found.get("running", 0) + found.get("waiting", 0)),
            waiting=int(found.get("waiting", 0)),
            used_share=min(found["used"], 1.0) if "used" in found else None,
            capacity_tokens=int(found.get("capacity", found.get("all_blocks", 0) // ranks)) or None,
            generated_tokens=found.get("generated"),
            is_asleep=found.get("awake") == 0,
        )
        for rank, found in figures.items()
    }


def total_of(loads: Collection[Load]) -> Load:
    """The combined load of engines among which the pod itself chooses."""
    shares = [load.used_share for load in loads if load.used_share is not None]
    counts = [load.generated_tokens for load in loads if load.generated_tokens is not None]
    return Load(
        requests=sum(load.requests for load in loads),
        waiting=sum(load.waiting for load in loads),
        used_share=sum(shares) / len(shares) if shares else None,
        capacity_tokens=sum(load.capacity_tokens or 0 for load in loads) or None,
        generated_tokens=sum(counts) if counts else None,
        is_asleep=any(load.is_asleep for load in loads),
    )


def _number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
