"""`kvfold serve`, recording and saving snapshots, under traffic and faults for a long while.

Simulated pods are killed one at a time, and lose batches. Clients leave early, and read slowly.
A broken promise gives exit status 1.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import random
import sys
import time
from collections import Counter, deque
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import msgpack
import uvloop

from kvfold.decoder.log import read_log
from kvfold.replay.engine import Layout, Request
from kvfold.replay.player import Player
from kvfold.replay.pod import SimulatedPod
from kvfold.replay.vocabulary import write_tokenizer
from tests.ports import free_ports
from tests.servers import Client, gateway_process, wait_until

from .measure import resident_bytes

LAYOUTS: list[Layout] = ["full", "full", "swa", "mamba"]
CLIENTS, SYSTEMS = 12, 8
LOST_SHARE = 0.02  # of batches
LIFE_S, DOWN_S = (8, 20), (0.2, 4)  # between two kills, and of each
SAMPLES = 120
GROWTH = 1.1  # at most, from the run's second quarter to its last


class Pod(SimulatedPod):
    lost = 0

    def _publish(self) -> None:
        if events := self.engine.take_events():
            lose = random.random() < LOST_SHARE
            Pod.lost += lose
            self.publisher.publish(msgpack.packb([time.time(), events, 0]), lose=lose)

    def copies(self) -> int:
        return sum(map(len, self.engine._copies.values()))

    def hit(self, prompt: list[int]) -> int:
        self.engine._extend_hashes(request := Request(prompt, None, len(prompt)))
        return self.engine._find_hit(request)[0] * self.engine.block_size


class Soak:
    def __init__(self, folder: Path) -> None:
        self.tokenizer, self.ports = write_tokenizer(folder), free_ports(len(LAYOUTS))
        self.pods: dict[str, Pod] = {}
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.prompts: deque[list[int]] = deque(maxlen=500)
        self.systems = [random.choices(range(200), k=400) for _ in range(SYSTEMS)]
        self.kills: dict[str, float] = {}  # the last of each pod
        self.until = 0.0

    async def start_pod(self, number: int) -> None:
        options = {"blocks": 1500, "decode_seconds_per_token": 0.004, "port": self.ports[number]}
        pod = Pod(self.tokenizer, layout=LAYOUTS[number], **options)
        self.pods[f"127.0.0.1:{self.ports[number]}"] = await pod.__aenter__()

    async def kill_pods(self) -> None:
        while time.monotonic() + LIFE_S[1] + DOWN_S[1] < self.until:
            await asyncio.sleep(random.uniform(*LIFE_S))
            name = f"127.0.0.1:{self.ports[(number := random.randrange(len(LAYOUTS)))]}"
            self.kills[name] = float("inf")
            await self.pods[name].__aexit__()
            self.kills[name] = time.monotonic()
            self.counts["pods killed"] += 1
            await asyncio.sleep(random.uniform(*DOWN_S))
            await self.start_pod(number)

    async def chat(self, http: aiohttp.ClientSession) -> None:
        prompt: list[int] = []
        while time.monotonic() < self.until:
            is_new = not prompt or len(prompt) > 1500 or random.random() < 0.2
            prompt = random.choice(self.systems) if is_new else prompt
            prompt = prompt + random.choices(range(200), k=random.randint(10, 200))
            self.prompts.append(prompt)
            await self.send(http, prompt, random.choice(["whole", "stream", "slow", "abort"]))

    async def send(self, http: aiohttp.ClientSession, prompt: list[int], manner: str) -> None:
        body = {"prompt": prompt, "max_tokens": random.randint(1, 40), "stream": manner != "whole"}
        body |= {"stream_options": {"include_usage": True}} if body["stream"] else {}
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
        elif manner == "abort" and fault == repr(TimeoutError()):
            self.counts["requests that their clients left"] += 1
        elif pod and self.kills.get(pod, 0) > began and "ClientPayloadError" in fault:
            self.counts["replies that a kill broke off"] += 1
        else:
            self.faults.append(f"a request was lost ({manner}, pod {pod}): {fault[:200]}")

    async def measure(self, pid: int) -> None:
        samples, pause_s = [], (self.until - time.monotonic()) / SAMPLES
        for _ in range(SAMPLES):
            await asyncio.sleep(pause_s)
            files = len(await asyncio.to_thread(os.listdir, f"/proc/{pid}/fd"))
            samples.append((round(resident_bytes(pid) / 1e6), files))
        for what, values in zip(("MB", "descriptors"), zip(*samples, strict=True), strict=True):
            peaks = [max(values[at : at + SAMPLES // 4]) for at in range(0, SAMPLES, SAMPLES // 4)]
            print(f"most {what}, by quarter: {peaks}")
            if peaks[3] > GROWTH * peaks[1]:
                self.faults.append(f"{what} did not level off")

    async def run(self, url: str, pid: int, seconds: float) -> None:
        self.until = time.monotonic() + seconds
        async with aiohttp.ClientSession(url) as http:
            chats = (self.chat(http) for _ in range(CLIENTS))
            await asyncio.gather(self.kill_pods(), self.measure(pid), *chats)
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
        for prompt in self.prompts:
            true = {name: hit for name, pod in self.pods.items() if (hit := pod.hit(prompt))}
            self.counts["final hits compared"] += len(true)
            if (ours := gateway.hits(prompt, model="sim")) != true:
                self.faults.append(f"a prompt has the hits {true}, and we predict {ours}")
        return held

    def replay(self, log: Path, held: dict[str, int]) -> None:
        list((player := Player()).play(read_log(log)))
        caches = (rank.stream.cache for rank in player.publishers.ranks())
        if (replayed := {cache.name: sum(cache.blocks.values()) for cache in caches}) != held:
            self.faults.append(f"the last recording ends with {replayed}, not {held}")


async def soak(folder: Path, seconds: float) -> list[str]:
    test, stderr, log = Soak(folder), folder / "stderr", folder / "log.zst"
    for number in range(len(LAYOUTS)):
        await test.start_pod(number)
    (folder / "config").write_text("{record_max_bytes: 5MB, record_keep: 2}")
    flags = [f"--pod={name}" for name in test.pods]
    flags += ["--config", folder / "config", "--record", log, "--state-dir", folder / "state"]
    with contextlib.ExitStack() as stack:
        serving = gateway_process(stderr, *flags)
        gateway, process = await asyncio.to_thread(stack.enter_context, serving)
        await test.run(gateway.url, process.pid, seconds)
        held = await asyncio.to_thread(test.compare, gateway)
        process.terminate()
        await asyncio.to_thread(wait_until, lambda: process.poll() is not None, 60)
    test.replay(log, held)
    for pod in test.pods.values():
        await pod.__aexit__()
    if process.returncode or "Traceback" in stderr.read_text():
        test.faults.append(f"the gateway failed:\n{stderr.read_text()[-3000:]}")
    for what, count in [*test.counts.items(), ("batches lost", Pod.lost)]:
        print(f"{what}: {count}")
    return test.faults


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    random.seed(options.seed)
    logging.getLogger("aiohttp.server").disabled = True  # the pods', which complain when killed
    with TemporaryDirectory() as folder:
        faults = uvloop.run(soak(Path(folder), 60 * options.minutes))
    print(*faults[:20], f"{len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
