"""Two teams on the same real vLLM pods, with and without tenants. docs/routing.md has the method.

A uses the openai client, and B the anthropic client. The pods' worker is the tests' stand-in, which
sleeps for each token that it would compute. A missed target gives exit status 1.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.measure import key_kept_in
from benchmarks.routers import START_TIMEOUT_S
from benchmarks.streams import Shape, Stream, Team, by_anthropic, by_openai
from kvfold.cext.cost.load import work
from kvfold.router.scheduling.claim import reply_work
from kvfold.router.scheduling.constants import ATTENTION_TOKENS
from tests.engine.chats import catch_up, pod_flags
from tests.engine.pods import EnginePod, running_pods
from tests.servers import gateway_process, wait_until

PODS, FLOOD = 2, 100
STEP_MS, TOKEN_MS, STEP_TOKENS = 25, 0.05, 2048
WARM_UP_S, GAP_S = 8.0, 2.0  # before anything is measured; between B's requests
WEIGHTS = {"a": 2, "b": 1}
MAX_ENDS, MAX_TTFT, MIN_THROUGHPUT, MAX_SHARE_ERROR = 1, 0.2, 0.95, 0.1
COUNTERS = "prompt_tokens_total", "generation_tokens_total", "num_preemptions_total"


class Scenario(NamedTuple):
    flags: str
    a: Shape
    b: Shape  # beside A's flood
    layout: str = "full"
    waits_for_ends: bool = True  # else a request waits for prefills, whether or not replies end


SCENARIOS = {  # by the bottleneck
    "memory": Scenario(
        "--num-gpu-blocks-override 768", Shape(1200, (120, 360)), Shape(200, (8, 24))
    ),
    "sequences": Scenario("--max-num-seqs 8", Shape(200, (120, 360)), Shape(200, (8, 24))),
    # B's prompts are the longer ones, or they would go first with no tenants too.
    "prefill": Scenario("", Shape(4000, (4, 4)), Shape(4100, (4, 4)), waits_for_ends=False),
    "hybrid": Scenario(
        "--num-gpu-blocks-override 896", Shape(1200, (120, 360)), Shape(200, (8, 24)), "swa"
    ),
}


class Flood(NamedTuple):
    idle_ttft_s: float  # B's, before the flood
    ttfts: list[float]
    a_ends: list[list[float]]  # for each of B's: how long before its first token those of A ended
    rates: list[float]  # of `COUNTERS`, a second
    waiting: float  # in the pods, on average


async def flood(url: str, pods: Sequence[EnginePod], case: Scenario, seconds: float) -> Flood:
    async with by_openai(url, "key-a") as ask_a, by_anthropic(url, "key-b") as ask_b:
        a, b = Team(ask_a, case.a, "a"), Team(ask_b, case.b, "b")
        for _ in range(2 * PODS):
            await b.send()
        idle_ttft_s, b.streams = _ttft(b.streams[-1]), []
        async with a.flooding(FLOOD), asyncio.TaskGroup() as group:
            await asyncio.sleep(WARM_UP_S)
            (since, before), waiting = await asyncio.to_thread(_read, pods, COUNTERS), []
            while time.monotonic() < since + seconds:
                group.create_task(b.send())
                await asyncio.sleep(GAP_S)
                waiting += (await asyncio.to_thread(_read, pods, ["num_requests_waiting"]))[1]
            until, after = await asyncio.to_thread(_read, pods, COUNTERS)
    ends = [each.ended_at for each in a.streams if each.ended_at]
    return Flood(
        idle_ttft_s,
        [_ttft(each) for each in b.streams],
        [[s.began_at - end for end in ends if s.sent_at < end < s.began_at] for s in b.streams],
        [(now - then) / (until - since) for now, then in zip(after, before, strict=True)],
        mean(waiting),
    )


async def shares(url: str, case: Scenario, seconds: float) -> list[float]:
    """The work of each team's requests that began in that time. B's prompts are half as long."""
    async with by_openai(url, "key-a") as ask_a, by_anthropic(url, "key-b") as ask_b:
        shorter = case.a._replace(prompt_tokens=case.a.prompt_tokens // 2)
        a, b = Team(ask_a, case.a, "a, busy"), Team(ask_b, shorter, "b, busy")
        async with a.flooding(FLOOD // 2), b.flooding(FLOOD // 2):
            await asyncio.sleep(WARM_UP_S)
            since = time.monotonic()
            await asyncio.sleep(seconds)
            begun = [[s for s in team.streams if (s.began_at or 0) > since] for team in (a, b)]
            await asyncio.gather(*(each.ended.wait() for streams in begun for each in streams))
    return [sum(map(_work, streams)) for streams in begun]


def compare(case: Scenario, pods: Sequence[EnginePod], folder: Path, seconds: float) -> bool:
    """Print the scenario's lines, and return whether all of its targets are met."""
    with _gateway(pods, folder, None) as url:
        plain = asyncio.run(flood(url, pods, case, seconds))
    with _gateway(pods, folder, dict.fromkeys(WEIGHTS, 1)) as url:
        fair = asyncio.run(flood(url, pods, case, seconds))
    with _gateway(pods, folder, WEIGHTS) as url:
        of_a, of_b = asyncio.run(shares(url, case, seconds))

    # An engine plans a step ahead, so two may pass before that of a request which need not wait.
    step_s = (STEP_MS + TOKEN_MS * min(case.a.prompt_tokens, STEP_TOKENS)) / 1000
    start_s = fair.idle_ttft_s + 2 * step_s
    ends = [max(sum(s > start_s for s in each) for each in run.a_ends) for run in (fair, plain)]
    ttft = mean(fair.ttfts) / mean(plain.ttfts)
    prompts, outputs = (fair.rates[i] / plain.rates[i] for i in range(2))
    share = of_a / of_b / (WEIGHTS["a"] / WEIGHTS["b"]) if of_b else math.inf
    lines = {
        f"A's that ended while one of B's {len(fair.ttfts)} waited: at most {ends[0]}, against "
        f"{ends[1]}; {max(map(len, fair.a_ends))} with the {start_s:.2f} s that starting takes": (
            ends[0] <= MAX_ENDS if case.waits_for_ends else None
        ),
        f"B's mean time to first token: {ttft:.3f} times; {mean(fair.ttfts):.2f} s against "
        f"{mean(plain.ttfts):.2f} s, and {fair.idle_ttft_s:.2f} s when idle": ttft <= MAX_TTFT,
        f"throughput: {prompts:.3f} times {plain.rates[0]:.0f} prompt tokens a second, and "
        f"{outputs:.3f} times {plain.rates[1]:.0f} output tokens": (
            min(prompts, outputs) >= MIN_THROUGHPUT
        ),
        f"A's work over B's: {share:.3f} times their weights": abs(share - 1) <= MAX_SHARE_ERROR,
        f"waiting in the pods: {fair.waiting:.1f} against {plain.waiting:.1f}; preemptions a "
        f"second: {fair.rates[2]:.2f} against {plain.rates[2]:.2f}": None,
    }
    for line, is_met in lines.items():
        print(f"  {'' if is_met is None else 'met' if is_met else 'MISSED':8}{line}", flush=True)
    return False not in lines.values()


def start_pods(case: Scenario, folder: Path) -> contextlib.AbstractContextManager[list[EnginePod]]:
    return running_pods(
        [case.layout] * PODS,
        folder,
        flags=["--max-num-batched-tokens", str(STEP_TOKENS), *case.flags.split()],
        environment={
            "STANDIN_TOKEN_MS": str(TOKEN_MS),
            "STANDIN_STEP_MS": str(STEP_MS),
            "STANDIN_REPLY_TOKENS": "8192",  # so that `max_tokens` ends each reply
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600",  # so that none closes as a request is sent
        },
    )


@contextlib.contextmanager
def _gateway(
    pods: Sequence[EnginePod], folder: Path, weights: dict[str, int] | None
) -> Iterator[str]:
    log, flags = folder / "gateway.log", pod_flags(pods)
    if weights:
        tenants = {name: {"keys": [f"key-{name}"], "weight": w} for name, w in weights.items()}
        (config := folder / "kvfold.yaml").write_text(json.dumps({"tenants": tenants}))
        flags += ["--config", str(config)]
    wait_until(lambda: not any(_read(pods, ["num_requests_running", "num_requests_waiting"])[1]))
    with key_kept_in(folder), gateway_process(log, *flags) as (gateway, _):
        wait_until(lambda: "loaded the tokenizer" in log.read_text(), START_TIMEOUT_S)
        catch_up(gateway, pods)
        yield gateway.url


def _read(pods: Sequence[EnginePod], names: Sequence[str]) -> tuple[float, list[float]]:
    return time.monotonic(), [sum(pod.metric(name) for pod in pods) for name in names]


def _ttft(stream: Stream) -> float:
    return stream.began_at - stream.sent_at


def _work(stream: Stream) -> float:
    prompt = stream.prompt_tokens
    return work(0, prompt, ATTENTION_TOKENS) + reply_work(prompt, stream.output_tokens)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--seconds", type=float, default=40, help="that each run measures")
    options = parser.parse_args()
    if not options.seconds >= GAP_S:
        parser.error(f"--seconds must be at least {GAP_S:g}")
    print(f"{PODS} pods on {os.cpu_count()} cores, {FLOOD} streams; with tenants against without")
    verdicts = []
    for name in options.scenarios:
        print(name, flush=True)
        with TemporaryDirectory() as folder, start_pods(SCENARIOS[name], Path(folder)) as pods:
            verdicts.append(compare(SCENARIOS[name], pods, Path(folder), options.seconds))
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
