"""The demo: the same chats through the real gateway and round-robin, on simulated pods."""

import asyncio
import itertools
import shutil
import statistics
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Self

import aiohttp

from ...config.settings import PodConfig, Settings
from ...decoder.log import read_log
from ...router.app.server import serving
from ..pod.server import SimulatedPod
from ..pod.vocabulary import write_tokenizer
from ..report.analysis import analyse
from ..report.html import as_html
from .traffic import TrafficError, Turn, make_chats, send_chats

MODEL = "sim"
PODS = 4
CHATS = 36
BLOCKS = 1024  # of 16 tokens: one pod cannot hold all the open chats, but the fleet can
# Slow enough to outweigh this process's own work on a busy machine. Fast enough that round-robin's
# pods prefill only about half the time: overload would inflate its times without limit.
PREFILL_SECONDS_PER_TOKEN = 125e-6
DECODE_SECONDS_PER_TOKEN = 10e-3
START_SECONDS = 20
POLL_SECONDS = 0.02
# Longer than a block, so that sending it again gives a hit.
EXAMPLE_CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Which pod knows me?"}]}


@dataclass(frozen=True)
class Outcome:
    """One policy's figures. The hit ratio is by the pods' own count; times are in seconds."""

    policy: str
    requests: int
    prompt_tokens: int
    hit_ratio: float
    ttft_mean: float
    ttft_p50: float
    ttft_p99: float

    @classmethod
    def of(cls, policy: str, turns: list[Turn]) -> Self:
        prompt_tokens = sum(turn.prompt_tokens for turn in turns)
        hit_ratio = sum(turn.cached_tokens for turn in turns) / prompt_tokens
        times = [turn.ttft for turn in turns]
        cuts = statistics.quantiles(times, n=100, method="inclusive")
        mean = statistics.fmean(times)
        return cls(policy, len(turns), prompt_tokens, hit_ratio, mean, cuts[49], cuts[98])


@dataclass(frozen=True)
class Results:
    pods: int
    chats: int
    outcomes: list[Outcome]  # kvfold's first
    exact_predictions: int  # of kvfold's requests
    recording: str  # the paths of two files, of kvfold's run
    report: str


@asynccontextmanager
async def demonstrating(
    progress: Callable[[str], None], port: int = 0
) -> AsyncIterator[tuple[Results, str]]:
    """Measure both policies, then give the results and the URL of the running gateway."""
    chats = make_chats(CHATS)
    with TemporaryDirectory(prefix="kvfold-demo-") as folder:
        tokenizer, log = write_tokenizer(Path(folder)), Path(folder, "events.jsonl.zst")
        progress(f"Starting {PODS} simulated pods and the gateway")
        async with _fleet(tokenizer) as urls, _gateway(urls, tokenizer, port, log) as gateway:
            progress(f"Sending {CHATS} chats through kvfold")
            routed = await send_chats(chats, MODEL, itertools.repeat(gateway))
            progress(f"Sending the same chats round-robin, straight to {PODS} fresh pods")
            async with _fleet(tokenizer) as fresh:
                rotated = await send_chats(chats, MODEL, itertools.cycle(fresh))
            outcomes = [Outcome.of("kvfold", routed), Outcome.of("round-robin", rotated)]
            exact = sum(turn.predicted_tokens == turn.cached_tokens for turn in routed)
            await _wait_for_the_recording(gateway)
            files = await asyncio.to_thread(_keep_with_report, log)
            yield Results(PODS, CHATS, outcomes, exact, *files), gateway


def _keep_with_report(log: Path) -> tuple[str, str]:
    """Copy the recording to a folder that stays, and write its report there. Return both paths."""
    kept = Path(shutil.copy(log, mkdtemp(prefix="kvfold-demo-")))
    found = analyse(read_log(kept))
    found.notes.insert(0, "The pods and the traffic of this run were simulated.")
    (report := kept.with_name("report.html")).write_text(as_html(found), "utf-8")
    return str(kept), str(report)


@asynccontextmanager
async def _fleet(tokenizer: Path) -> AsyncIterator[list[str]]:
    async with AsyncExitStack() as stack:
        urls = []
        for _ in range(PODS):
            pod = SimulatedPod(
                tokenizer,
                model=MODEL,
                blocks=BLOCKS,
                prefill_seconds_per_token=PREFILL_SECONDS_PER_TOKEN,
                decode_seconds_per_token=DECODE_SECONDS_PER_TOKEN,
            )
            urls.append((await stack.enter_async_context(pod)).url)
        yield urls


@asynccontextmanager
async def _gateway(urls: list[str], tokenizer: Path, port: int, log: Path) -> AsyncIterator[str]:
    pods = [PodConfig(url=url) for url in urls]
    settings = Settings(pods=pods, port=port, tokenizer=str(tokenizer), record=log)
    async with serving(settings) as gateway:
        await _wait_for_every_pod(gateway)
        yield gateway


async def _wait_for_every_pod(gateway: str) -> None:
    async with aiohttp.ClientSession(gateway) as session:
        for _ in range(int(START_SECONDS / POLL_SECONDS)):
            async with session.get("/ready") as ready, session.get("/kv/v1/pods") as listing:
                pods = (await listing.json())["pods"]
            if ready.ok and all(pod["healthy"] and pod["history"] == "complete" for pod in pods):
                return
            await asyncio.sleep(POLL_SECONDS)
    raise TrafficError(f"the gateway was not ready after {START_SECONDS} s; its pods: {pods}")


async def _wait_for_the_recording(gateway: str) -> None:
    async with aiohttp.ClientSession(gateway) as session:
        for _ in range(int(START_SECONDS / POLL_SECONDS)):
            async with session.get("/kv/v1/status") as reply:
                if not (await reply.json())["recording"]["behind_s"]:
                    return
            await asyncio.sleep(POLL_SECONDS)
    raise TrafficError(f"the recording was not on disk after {START_SECONDS} s")
