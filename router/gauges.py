"""A pod's load and capacity, from the text of its /metrics."""

import math
import re
from collections import defaultdict

from .policy import Load

_FIGURES = {
    b"vllm:num_requests_running": "running",
    b"vllm:num_requests_waiting": "waiting",
    b"vllm:kv_cache_usage_perc": "used",
    b"vllm:gpu_cache_usage_perc": "used",  # before 0.9.2
    b"vllm:cache_config_info": "config",
    b"sglang:num_running_reqs": "running",
    b"sglang:num_queue_reqs": "waiting",
    b"sglang:token_usage": "used",
    b"sglang:max_total_num_tokens": "capacity",
}
# A page has some 600 lines, of which a full parser would spend milliseconds on the other 595.
_SAMPLE = re.compile(rb"\n(%b)(?:\{(.*)\})?[ \t]+(\S+)" % b"|".join(_FIGURES))
_NUMBER_LABEL = re.compile(rb'(?:^|,) ?(\w+)="(-?\d{1,12})"')
_LARGEST = 1e12


def loads_by_rank(page: bytes, ranks: int) -> dict[int, Load]:
    """`ranks` is how many the pod has. Samples that make no sense are passed over."""
    figures: dict[int, dict[str, float]] = defaultdict(dict)
    for name, label_text, number in _SAMPLE.findall(b"\n" + page):
        labels = {key: int(value) for key, value in _NUMBER_LABEL.findall(label_text)}
        figure, value = _FIGURES[name], _number(number)
        if figure == "config":
            blocks = labels.get(b"num_gpu_blocks", 0) // ranks  # the one label that sums the ranks
            by_blocks = blocks * labels.get(b"block_size", 0)
            figure, value = "capacity", labels.get(b"kv_cache_size_tokens", by_blocks)
        is_total = b"priority" not in labels  # SGLang follows it with one for each priority
        if is_total and 0 <= value < _LARGEST:
            figures[labels.get(b"engine", labels.get(b"dp_rank", 0))][figure] = value
    return {
        rank: Load(
            requests=int(found.get("running", 0) + found.get("waiting", 0)),
            waiting=int(found.get("waiting", 0)),
            used_share=min(found["used"], 1.0) if "used" in found else None,
            capacity_tokens=int(found.get("capacity", 0)) or None,
        )
        for rank, found in figures.items()
    }


def _number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
