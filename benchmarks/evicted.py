"""Time to the first token of a prompt that the pod has lost, with and without the tier.

Two vLLM pods run SmolLM2 on the CPU, one request at a time, and only one has the connector. In
each round both get a new prompt three times: cold, cached, and once their own cache is emptied.
A reply with other `cached_tokens` than expected gives exit status 1.
"""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx

from benchmarks.measure import Row, WrongAnswer, interleaved
from tests.engine.pods import EnginePod
from tests.inference.pods import BLOCK, connector_flags, cpu_pods, new_prompt, reset
from tests.tier.rig import running_tier

TOKENS = 1500
HIT = (TOKENS - 1) // BLOCK * BLOCK
POOL_BYTES = 512 << 20  # a prompt takes 65 MiB


class Times(NamedTuple):
    cold: float
    cached: float
    evicted: float


def first_token_ms(pod: EnginePod, prompt: list[int], expected_hit: int) -> float:
    body = {"model": "smol", "prompt": prompt, "max_tokens": 1, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with httpx.Client(base_url=pod.url, trust_env=False, timeout=300) as client:
        start = time.perf_counter()
        with client.stream("POST", "/v1/completions", json=body) as reply:
            lines = (line for line in reply.raise_for_status().iter_lines() if "{" in line)
            next(lines)
            elapsed = time.perf_counter() - start
            usage = json.loads(list(lines)[-1].removeprefix("data:"))["usage"]
    if (hit := usage["prompt_tokens_details"]["cached_tokens"]) != expected_hit:
        raise WrongAnswer(f"{pod.url} had {hit} tokens cached, and should have had {expected_hit}")
    return 1000 * elapsed


def measure(pod: EnginePod, hit_once_evicted: int) -> Times:
    prompt = new_prompt(TOKENS)
    cold, cached = first_token_ms(pod, prompt, 0), first_token_ms(pod, prompt, HIT)
    reset(pod)
    return Times(cold, cached, first_token_ms(pod, prompt, hit_once_evicted))


def run(rounds: int, folder: Path) -> list[Row]:
    with (
        running_tier(folder, size=POOL_BYTES) as tier,
        cpu_pods("smollm2", 2, folder, 128, 2048, first_flags=connector_flags(tier)) as pods,
    ):
        for pod in pods:
            first_token_ms(pod, new_prompt(2 * BLOCK), 0)  # a pod's first request is slower
        runs = {"with": partial(measure, pods[0], HIT), "without": partial(measure, pods[1], 0)}
        times = interleaved(rounds, runs)
    ours, theirs = (Times(*zip(*times[name], strict=True)) for name in runs)
    return [
        Row("evicted from the pod", ours.evicted, theirs.evicted),
        Row("cold (the cost of writing through)", ours.cold, theirs.cold),
        Row("in the pod's own cache", ours.cached, theirs.cached),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be 1 or more")
    print(f"TTFT of {TOKENS:,} tokens in ms, with the tier against without: median (range)")
    with TemporaryDirectory() as folder:
        try:
            print(*run(rounds, Path(folder)), sep="\n")
        except WrongAnswer as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
