"""`kvfold serve`, recording and saving snapshots, under traffic and faults for a long while.

Simulated pods lose batches, and one at a time is killed or cannot serve. Clients leave early, read
slowly, and stall. A broken promise gives exit status 1.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import os
import random
import re
import sys
import time
from collections import Counter, deque
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import msgpack
import uvloop

from kvfold.decoder.log import read_log
from kvfold.replay.log.player import Player
from kvfold.replay.pod.block_pool import Layout
from kvfold.replay.pod.vocabulary import write_tokenizer
from tests.ports import free_ports
from tests.servers import Client, gateway_process, wait_until

from .measure import key_kept_in, resident_bytes
from .soak_clients import (
    BOUND_BYTES,
    STALLS,
    STATED_BYTES,
    TIMEOUT_S,
    Lost,
    Stall,
    is_dropped,
    open_files,
)
from .soak_pods import AILMENTS, Ailment, Pod

FULL_MINUTES = 20
LAYOUTS: list[Layout] = ["full", "full", "swa", "mamba"]
CLIENTS, SYSTEMS = 12, 8
LARGE_SHARE, LARGE_BYTES = 0.1, 200_000  # of requests, whose bodies need room in the gateway
BAD_S, DOWN_S = (8, 16), (0.2, 4)  # of a pod's ailment, and of its kill
SETTLE_S = 2  # between the two
RETURN_S = 60  # for a pod to get traffic again; the longest ejection is about half of that
CALM_S = (8, 16)  # between two crowds of stalled clients
SAMPLE_S = 0.25
GROWTH = 0.1  # at most, from the run's second quarter to its last

KILLED, LOST, FILLED = "pods killed", "batches lost", "samples with no room for an upload"
STRUCK, DROPPED = "requests sent to a pod that {}", "drops of a client that {}"
MUST_HAPPEN = [KILLED, LOST, FILLED, "large requests served"]
MUST_HAPPEN += [STRUCK.format(ailment.label) for ailment in AILMENTS]
MUST_HAPPEN += [DROPPED.format(stall.label) for stall in STALLS]


class Sample(NamedTuple):
    quarter: int
    is_calm: bool  # no client is stalled
    values: dict[str, int]


class Soak:
    def __init__(self, folder: Path, workers: int) -> None:
        self.workers = workers  # each has room for the largest body, which is `BOUND_BYTES`
        self.tokenizer, self.ports = write_tokenizer(folder), free_ports(len(LAYOUTS))
        self.pods: dict[str, Pod] = {}
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.prompts: deque[list[int]] = deque(maxlen=500)
        self.systems = [random.choices(range(200), k=400) for _ in range(SYSTEMS)]
        self.kills: dict[str, float] = {}  # the last of each pod
        self.recovering: dict[str, float] = {}  # pods that have served nothing since then
        self.samples: list[Sample] = []
        self.ailment: Ailment | None = None
        self.is_calm = True
        self.began = self.until = 0.0

    def fault(self, text: str) -> None:
        during = f", while a pod {self.ailment.label}" if self.ailment else ""
        self.faults.append(f"at {time.monotonic() - self.began:.0f} s{during}: {text}")

    async def start_pod(self, number: int) -> None:
        options = {"blocks": 1500, "decode_seconds_per_token": 0.004, "port": self.ports[number]}
        pod = Pod(self.tokenizer, layout=LAYOUTS[number], **options)
        self.pods[f"127.0.0.1:{self.ports[number]}"] = await pod.__aenter__()

    async def trouble_pods(self) -> None:
        for ailment in itertools.cycle(AILMENTS):
            seconds = max(ailment.least_s, random.uniform(*BAD_S))
            if time.monotonic() + seconds + 2 * SETTLE_S + DOWN_S[1] > self.until:
                return
            await asyncio.sleep(SETTLE_S)
            if in_use := [name for name in self.pods if name not in self.recovering]:
                await self.sicken(random.choice(in_use), ailment, seconds)
            await asyncio.sleep(SETTLE_S)
            await self.kill(random.randrange(len(LAYOUTS)))

    async def sicken(self, name: str, ailment: Ailment, seconds: float) -> None:
        pod, began, hanging = self.pods[name], time.monotonic(), 0
        pod.sicken(ailment)
        self.ailment = ailment
        while (lasted := await asyncio.sleep(SAMPLE_S, time.monotonic() - began)) < seconds:
            hanging = max(hanging, pod.hanging if lasted > ailment.patience_s else 0)
        if hanging:
            self.fault(f"{hanging} requests still hung on {name} after {ailment.patience_s} s")
        pod.cure()
        self.ailment, self.recovering[name] = None, time.monotonic()
        self.counts["pods made bad"] += 1
        self.counts[STRUCK.format(ailment.label)] += pod.struck

    async def kill(self, number: int) -> None:
        name = f"127.0.0.1:{self.ports[number]}"
        self.kills[name] = float("inf")
        await self.pods[name].__aexit__()
        self.kills[name] = time.monotonic()
        self.counts[KILLED] += 1
        await asyncio.sleep(random.uniform(*DOWN_S))
        await self.start_pod(number)
        self.recovering.setdefault(name, time.monotonic())

    async def watch_recoveries(self) -> None:
        while self.is_on():
            await asyncio.sleep(1)
            for name, since in list(self.recovering.items()):
                if time.monotonic() > since + RETURN_S:
                    self.fault(f"pod {name} has served nothing in {RETURN_S} s since it recovered")
                    del self.recovering[name]

    def is_on(self) -> bool:
        return time.monotonic() < self.until or bool(self.recovering)

    async def stall_clients(self, port: int, pids: list[int]) -> None:
        async def stall_one(stall: Stall) -> None:
            try:
                if await is_dropped(stall, port, pids):
                    self.counts[DROPPED.format(stall.label)] += 1
                else:
                    self.fault(f"a client that {stall.label} was held for {stall.deadline_s} s")
            except Lost as error:
                self.fault(f"a request was lost before its client stalled: {error}")

        while time.monotonic() + CALM_S[1] < self.until:
            await asyncio.sleep(random.uniform(*CALM_S))
            self.is_calm = False
            crowd = [each for each in STALLS for _ in range(each.clients * self.workers)]
            await asyncio.gather(*map(stall_one, crowd))
            await asyncio.sleep(1)  # for the gateway to see the last of them leave
            self.is_calm = True

    async def chat(self, http: aiohttp.ClientSession) -> None:
        prompt: list[int] = []
        while self.is_on():
            is_new = not prompt or len(prompt) > 1500 or random.random() < 0.2
            prompt = random.choice(self.systems) if is_new else prompt
            prompt = prompt + random.choices(range(200), k=random.randint(10, 200))
            self.prompts.append(prompt)
            await self.send(http, prompt, random.choice(["whole", "stream", "slow", "abort"]))

    async def send(self, http: aiohttp.ClientSession, prompt: list[int], manner: str) -> None:
        body = {"prompt": prompt, "max_tokens": random.randint(1, 40), "stream": manner != "whole"}
        body |= {"stream_options": {"include_usage": True}} if body["stream"] else {}
        body |= {"user": "x" * LARGE_BYTES} if (is_large := random.random() < LARGE_SHARE) else {}
        began, pod, text = time.monotonic(), None, b""
        try:
            async with (
                asyncio.timeout(random.uniform(0, 0.08) if manner == "abort" else 60),
                http.post("/v1/completions", json=body) as reply,
            ):
                pod = reply.headers.get("x-kvfold-pod")
                async for chunk in reply.content.iter_chunked(512):
                    text += chunk
                    await asyncio.sleep(0.05 if manner == "slow" else 0)
            fault = (
                None if reply.status == 200 and b'"usage"' in text else f"{reply.status} {text!r}"
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            fault = repr(error)
        if fault is None:
            self.counts["requests served"] += 1
            self.counts["large requests served"] += is_large
            if pod in self.recovering and began > self.recovering[pod]:
                del self.recovering[pod]
        elif manner == "abort" and fault == repr(TimeoutError()):
            self.counts["requests that their clients left"] += 1
        elif pod and self.kills.get(pod, 0) > began and "ClientPayloadError" in fault:
            self.counts["replies that a kill broke off"] += 1
        else:
            what = "a large request" if is_large else "a request"
            self.fault(f"{what} was lost ({manner}, pod {pod}): {fault[:200]}")

    async def measure(self, http: aiohttp.ClientSession, pids: list[int]) -> None:
        while (now := await asyncio.sleep(SAMPLE_S, time.monotonic())) < self.until:
            files = len(await asyncio.to_thread(open_files, pids))
            values = {"MB": round(sum(map(resident_bytes, pids)) / 1e6), "descriptors": files}
            quarter = int(4 * (now - self.began) / (self.until - self.began))
            self.samples.append(Sample(quarter, self.is_calm, values))
            async with http.get("/metrics") as reply:
                buffered = _buffered_bytes(await reply.text()) or 0
            self.counts[FILLED] += buffered > BOUND_BYTES - STATED_BYTES
            if buffered > (bound := self.workers * BOUND_BYTES):
                self.fault(f"{buffered} bytes are buffered, and the bound is {bound}")

    def check_growth(self) -> None:
        """What stalled clients take must not hide a leak, and the allocator keeps their memory."""
        calm = [sample for sample in self.samples if sample.is_calm]
        first = itertools.takewhile(lambda sample: sample.is_calm, self.samples)
        own_mb = max((sample.values["MB"] for sample in first), default=0)
        print(f"most MB before any client stalled: {own_mb}")
        for what, when, samples in (
            ("MB", "", self.samples),
            ("descriptors", "", self.samples),
            ("descriptors", " with no client stalled", calm),
        ):
            peaks = [
                max((each.values[what] for each in samples if each.quarter == n), default=0)
                for n in range(4)
            ]
            print(f"most {what}{when}, by quarter: {peaks}")
            if peaks[3] - peaks[1] > GROWTH * (own_mb if what == "MB" else peaks[1]):
                self.faults.append(f"{what}{when} did not level off")

    async def run(self, gateway: Client, pids: list[int], seconds: float) -> None:
        self.began = time.monotonic()
        self.until = self.began + seconds
        async with aiohttp.ClientSession(gateway.url) as http:
            await asyncio.gather(
                self.trouble_pods(),
                self.watch_recoveries(),
                self.stall_clients(gateway.base_url.port, pids),
                self.measure(http, pids),
                *(self.chat(http) for _ in range(CLIENTS)),
            )
        await asyncio.sleep(1)
        for pod in self.pods.values():  # only a later batch shows that the last was lost
            pod.publisher.publish(msgpack.packb([time.time(), [], 0]))

    def compare(self, gateway: Client) -> dict[str, int]:
        """Gives the blocks that each pod has."""
        held = {name: pod.copies() for name, pod in self.pods.items()}
        for name, pod in self.pods.items():
            entry = gateway.caught_up(name, pod.publisher.last_seq)
            if (found := (entry["in_flight"], entry["blocks"])) != (0, {"GPU": held[name]}):
                self.faults.append(f"pod {name} has {held[name]} blocks, and we have {found}")
        if gateway.get("/kv/v1/status").json()["held"]:
            self.faults.append("requests are still held")
        if (buffered := _buffered_bytes(gateway.get("/metrics").text)) != 0:
            self.faults.append(f"kvfold_buffered_bytes ends as {buffered}, not 0")
        for prompt in self.prompts:
            true = {name: hit for name, pod in self.pods.items() if (hit := pod.hit(prompt))}
            self.counts["final hits compared"] += len(true)
            if (ours := gateway.hits(prompt, model="sim")) != true:
                self.faults.append(f"a prompt has the hits {true}, and we predict {ours}")
        return held

    def replay(self, log: Path, held: dict[str, int]) -> None:
        list((player := Player()).play(read_log(log)))
        caches = (rank.sequencer.cache for rank in player.publishers.ranks())
        if (replayed := {cache.name: sum(cache.blocks.values()) for cache in caches}) != held:
            self.faults.append(f"the last recording ends with {replayed}, not {held}")


def _buffered_bytes(metrics: str) -> int | None:
    found = re.search(r"^kvfold_buffered_bytes (\S+)", metrics, re.MULTILINE)
    return int(float(found[1])) if found else None


async def soak(folder: Path, seconds: float, workers: int) -> list[str]:
    test, stderr, log = Soak(folder, workers), folder / "stderr", folder / "log.zst"
    for number in range(len(LAYOUTS)):
        await test.start_pod(number)
    (folder / "config").write_text("{record_max_bytes: 5MB, record_keep: 2}")
    flags = [f"--workers={workers}", *(f"--pod={name}" for name in test.pods)]
    flags += ["--config", folder / "config", "--record", log, "--state-dir", folder / "state"]
    os.environ["KVFOLD_CLIENT_TIMEOUT_S"] = str(TIMEOUT_S)
    os.environ["KVFOLD_MAX_BUFFERED_BYTES"] = str(BOUND_BYTES)
    with key_kept_in(folder), contextlib.ExitStack() as stack:
        serving = gateway_process(stderr, *flags)
        gateway, process = await asyncio.to_thread(stack.enter_context, serving)
        status = (await asyncio.to_thread(gateway.get, "/kv/v1/status")).json()
        await test.run(gateway, [process.pid, *status.get("workers", {}).get("pids", [])], seconds)
        held = await asyncio.to_thread(test.compare, gateway)
        process.terminate()
        await asyncio.to_thread(wait_until, lambda: process.poll() is not None, 60)
    test.check_growth()
    test.replay(log, held)
    for pod in test.pods.values():
        await pod.__aexit__()
    if process.returncode or "Traceback" in stderr.read_text():
        test.faults.append(f"the gateway failed:\n{stderr.read_text()[-3000:]}")
    test.counts[LOST] = Pod.lost
    for what, count in sorted(test.counts.items()):
        print(f"{what}: {count}")
    if seconds >= 60 * FULL_MINUTES:
        test.faults += [f"there were no {what}" for what in MUST_HAPPEN if not test.counts[what]]
    return test.faults


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=FULL_MINUTES)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    random.seed(options.seed)
    logging.getLogger("aiohttp.server").disabled = True  # the pods', which complain when killed
    with TemporaryDirectory() as folder:
        faults = uvloop.run(soak(Path(folder), 60 * options.minutes, options.workers))
    kinds: dict[str, list[str]] = {}
    for fault in faults:
        kinds.setdefault(re.sub(r"\d+", "", fault.partition("(")[0])[:100], []).append(fault)
    for first, *rest in list(kinds.values())[:40]:
        print(first + (f" (and {len(rest)} like it)" if rest else ""))
    print(f"{len(faults)} faults")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
