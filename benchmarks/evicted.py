"""Time to the first token of a prompt that the pod has lost, with and without the tier.

Two vLLM pods run SmolLM2 on the CPU, one request at a time, and only one has the connector. In
each round both get the same new prompt, cold and then cached, and they take turns to go first. The
last rounds' prompts come once more, after the pods' own caches are emptied.

A machine's speed can drift from one prompt to the next by more than the tier costs. So the pods
then compute new prompts at the same time, on the same core, and their processor time is compared.

A reply with other `cached_tokens` than expected, or a missed "must", gives exit status 1.
"""

import argparse
import itertools
import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import httpx

from benchmarks.measure import Row, WrongAnswer, cpu_seconds, interleaved, run_and_judge
from tests.engine.pods import EnginePod
from tests.inference.pods import BLOCK, connector_flags, cpu_pods, new_prompt, reset
from tests.tier.rig import running_tier

TOKENS = 1500
HIT = (TOKENS - 1) // BLOCK * BLOCK
POOL_BYTES = 512 << 20  # a prompt takes 65 MiB
EVICTED_ROUNDS = 4  # the pool must hold their prompts
SIDE_BY_SIDE_ROUNDS = 6
# vLLM's CPU back end expects tcmalloc. With glibc's defaults, a pod spends 1 to 10% of a prefill on
# faulting in again what it has just freed, and how much differs from one process to the next.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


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


def cold_and_cached(pod: EnginePod, prompts: Iterator[list[int]]) -> tuple[float, float]:
    prompt = next(prompts)
    return first_token_ms(pod, prompt, 0), first_token_ms(pod, prompt, HIT)


def evicted(pod: EnginePod, prompts: Iterator[list[int]], hit: int) -> float:
    reset(pod)
    return first_token_ms(pod, next(prompts), hit)


def side_by_side(pods: list[EnginePod], tier: int) -> list[float]:
    """The processor's ms for a new prompt in each pod. The first also bears the tier's."""
    sides, core = [[*pods[0].pids(), tier], pods[1].pids()], {min(os.sched_getaffinity(0))}
    for pid in itertools.chain(*sides):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            os.sched_setaffinity(int(thread.name), core)
    before = [sum(map(cpu_seconds, pids)) for pids in sides]
    with ThreadPoolExecutor() as threads:
        list(threads.map(partial(first_token_ms, prompt=new_prompt(TOKENS), expected_hit=0), pods))
    after = [sum(map(cpu_seconds, pids)) for pids in sides]
    return [1000 * (end - start) for start, end in zip(before, after, strict=True)]


def run(rounds: int, folder: Path, *, is_control: bool) -> list[Row]:
    prompts = [new_prompt(TOKENS) for _ in range(1 + rounds)]  # the first faults a pod's memory in
    last = prompts[-min(rounds, EVICTED_ROUNDS) :]
    with running_tier(folder, size=POOL_BYTES) as tier, patch.dict(os.environ, KEEP_FREED_MEMORY):
        flags, hit = ([], 0) if is_control else (connector_flags(tier), HIT)
        with cpu_pods("smollm2", 2, folder, 128, 2048, first_flags=flags) as both:
            pods, hits = {"with": both[0], "without": both[1]}, {"with": hit, "without": 0}
            runs = {name: partial(cold_and_cached, pods[name], iter(prompts)) for name in pods}
            times = interleaved(1 + rounds, runs)
            again = {name: partial(evicted, pods[name], iter(last), hits[name]) for name in pods}
            lost = interleaved(len(last), again)
            count = min(rounds, SIDE_BY_SIDE_ROUNDS)
            spent = [side_by_side(both, tier.process.pid) for _ in range(count)]
    ours, theirs = (list(zip(*times[name][1:], strict=True)) for name in pods)
    return [
        Row("cold (the cost of writing through)", ours[0], theirs[0], must=1.03),
        Row("cold, in processor time, side by side", *zip(*spent, strict=True), must=1.03),
        Row("in the pod's own cache", ours[1], theirs[1]),
        Row("evicted from the pod", lost["with"], lost["without"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=14)
    parser.add_argument("--control", action="store_true", help="give neither pod the connector")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    sides = "one pod against its like" if options.control else "with the tier against without"
    print(f"TTFT of {TOKENS:,} tokens in ms, {sides}: median (range)")
    run_and_judge(partial(run, options.rounds, is_control=options.control))


if __name__ == "__main__":
    main()
