"""The same chats through kvfold, round-robin, SMG and vllm-router, to real vLLM pods.

The pods' worker is the tests' stand-in, which sleeps for each token that it would compute. Each
round has its own seed and its own order of routers. Each run has a new router and empty caches.
The exit status is 1 if a request fails, or if kvfold is not the fastest over all rounds.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from benchmarks.routers import MODEL, ROUTERS
from kvfold.replay.demo.demo import Outcome
from kvfold.replay.demo.traffic import Chat, TrafficError, make_chats, send_chats
from tests.engine.pods import EnginePod, running_pods

PODS = 4
CHATS_PER_SECOND = 1.5  # of 5.5 turns on average
THINK_SECONDS = (1.0, 3.0)
BLOCKS = 384  # of 16 tokens: the open chats overflow one pod, and nearly fill the fleet
MAX_TOKENS = 4096  # of one request
# Round-robin's pods prefill about half the time: overload would inflate its times without limit.
TOKEN_MS = 0.25
STEP_MS = 15
COUNTERS = ("request_success_total", "prefix_cache_hits_total", "prefix_cache_queries_total")


@dataclass(frozen=True)
class Run:
    client: Outcome
    hit_ratio: float  # by the pods' counters
    requests: list[int]  # that each pod served
    busy: float  # the share of this machine's processor time

    def figures(self) -> dict[str, float]:
        return {
            "hits, %": 100 * self.hit_ratio,
            "busiest pod, %": 100 * max(self.requests) / sum(self.requests),
            "TTFT mean, ms": 1000 * self.client.ttft_mean,
            "TTFT p50, ms": 1000 * self.client.ttft_p50,
            "TTFT p99, ms": 1000 * self.client.ttft_p99,
            "machine busy, %": 100 * self.busy,
        }


def measure(router: str, chats: list[Chat], pods: Sequence[EnginePod], logs: Path) -> Run:
    for pod in pods:
        _empty_cache(pod)
    with ROUTERS[router](pods, logs / "router.log") as urls:
        before, (idle_before, ticks_before) = _counters(pods), _processor_ticks()
        turns = asyncio.run(send_chats(chats, MODEL, itertools.cycle(urls)))
        idle, ticks = _processor_ticks()
    requests, hits, queries = (
        [now - then for now, then in zip(*counts, strict=True)]
        for counts in zip(_counters(pods), before, strict=True)
    )
    if sum(requests) != len(turns):
        raise TrafficError(f"{len(turns)} requests were sent, but the pods served {requests}")
    busy = 1 - (idle - idle_before) / (ticks - ticks_before)
    return Run(Outcome.of(router, turns), sum(hits) / sum(queries), requests, busy)


def _empty_cache(pod: EnginePod) -> None:
    """A pod announces a reset only with its next step, so a chat follows. It warms the pod, too."""
    with httpx.Client(base_url=pod.url, trust_env=False, timeout=60) as client:
        if not client.post("/reset_prefix_cache").raise_for_status().json()["success"]:
            raise TrafficError(f"{pod.url} did not empty its cache")
        hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        client.post("/v1/chat/completions", json=hello | {"stream": True}).raise_for_status()


def _counters(pods: Sequence[EnginePod]) -> list[list[int]]:
    return [[int(pod.metric(name)) for pod in pods] for name in COUNTERS]


def _processor_ticks() -> tuple[int, int]:
    """Those spent idle, and all."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[3] + ticks[4], sum(ticks)


def _start_pods(logs: Path) -> contextlib.AbstractContextManager[list[EnginePod]]:
    return running_pods(
        ["full"] * PODS,
        logs,
        flags=["--num-gpu-blocks-override", str(BLOCKS), "--max-model-len", str(MAX_TOKENS)],
        environment={
            "STANDIN_TOKEN_MS": str(TOKEN_MS),
            "STANDIN_STEP_MS": str(STEP_MS),
            "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600",  # so that none closes as a request is sent
        },
    )


def _report(runs: dict[str, list[Run]]) -> None:
    figures = {router: [run.figures() for run in each] for router, each in runs.items()}
    _print_row("", runs)
    for name in next(iter(figures.values()))[0]:
        _print_row(name, (_spread([run[name] for run in each]) for each in figures.values()))


def _compare(runs: dict[str, list[Run]]) -> bool:
    """Print kvfold's mean time to first token over each other's. Return whether it leads them."""
    means = []
    for name in [name for name in runs if name != "kvfold"]:
        pairs = zip(runs["kvfold"], runs[name], strict=True)
        ratios = [ours.client.ttft_mean / theirs.client.ttft_mean for ours, theirs in pairs]
        means.append(statistics.geometric_mean(ratios))
        by_round = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"kvfold / {name}: {means[-1]:.2f} as a geometric mean; by round {by_round}")
    return all(mean < 1 for mean in means)


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def _print_row(label: str, cells: Iterable[str]) -> None:
    print(f"{label:16}" + "".join(f"{cell:>28}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--chats", type=int, default=36, help="in each run")
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    options = parser.parse_args()
    if min(options.rounds, options.chats) < 1:
        parser.error("--rounds and --chats must be at least 1")
    names = list(dict.fromkeys(options.routers))
    runs: dict[str, list[Run]] = {name: [] for name in names}
    print(f"Starting {PODS} pods", file=sys.stderr)
    with TemporaryDirectory() as folder, _start_pods(Path(folder)) as pods:
        for seed in range(options.rounds):
            chats = make_chats(options.chats, seed, CHATS_PER_SECOND, THINK_SECONDS)
            first = seed % len(names)
            for name in names[first:] + names[:first]:
                try:
                    runs[name].append(run := measure(name, chats, pods, Path(folder)))
                except TrafficError as error:
                    sys.exit(f"{name}: {error}")
                figures = "; ".join(f"{key} {value:.1f}" for key, value in run.figures().items())
                print(f"round {seed + 1}, {name}: requests {run.requests}; {figures}", flush=True)
    print(
        f"\n{PODS} pods of {16 * BLOCKS:,} tokens, {TOKEN_MS} ms a token and {STEP_MS} ms a step, "
        f"on {os.cpu_count()} cores; {options.chats} chats; median (range) of {options.rounds}"
    )
    _report(runs)
    if "kvfold" in runs and not _compare(runs):
        sys.exit(1)


if __name__ == "__main__":
    main()
