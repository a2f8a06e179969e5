"""Writes event logs whose queries carry the answers of vLLM's own scheduler.

Run it with the Python of an environment made by tests/engine/setup. Set PYTHONHASHSEED too
for the same logs each time: the CPU tier's events depend on the order of sets.
"""

import argparse
import base64
import gzip
import json
import random
import sys
from functools import partial
from itertools import count
from pathlib import Path

import msgspec
import vllm
from layouts import LAYOUTS
from pod import Pod, build_scheduler
from traffic import Traffic
from vllm.config import ModelConfig

QUERIES = 240


class Fleet:
    """Three pods of one layout, and the log of what they sent and answered."""

    def __init__(self, model, recipe, r):
        self.records = [{"kind": "header", "format": "kvfold-log", "version": 1}]
        self.clock, self.pods = 0.0, {}
        for name, n in zip("abc", r.sample([1, 2, 3], 3), strict=True):
            layout = recipe(r, r.choice([4, 8, 8, 12, 16]), n)
            if layout.shuffled:
                r.shuffle(layout.groups)
            publish = partial(self.publish, name, count())
            self.pods[name] = Pod(build_scheduler(model, layout, r), layout, r, publish)
            groups = [
                {"group_idx": i, "kind": group.kind, "attention_chunk_size": group.span}
                for i, group in enumerate(layout.groups)
                if group.kind == "chunked_local_attention"
            ]
            about = {"engine": "vllm", "engine_version": vllm.__version__, "note": repr(layout)}
            about |= {"groups": groups} if groups else {}
            self.records.append({"kind": "pod", "pod": name, "model": "m"} | about)

    def publish(self, pod, numbers, batch):
        batch.ts, batch.data_parallel_rank = self.clock, 0
        payload = base64.b64encode(msgspec.msgpack.encode(batch)).decode()
        frame = {"seq": next(numbers), "topic": "", "payload": payload}
        self.records.append({"kind": "batch", "t": self.clock, "pod": pod} | frame)

    def step(self, times=1):
        for _ in range(times):
            self.clock = round(self.clock + 0.02, 2)
            for pod in self.pods.values():
                pod.step()

    def drain(self):
        """Aborts as it goes, since a Mamba prefill with a lookahead above 1 may never end."""
        while busy := [pod for pod in self.pods.values() if pod.scheduler.has_requests()]:
            busy[0].abort()
            self.step(5)

    def ask(self, name, prompt):
        query = {"kind": "query", "t": self.clock, "id": name, "model": "m"}
        images = [dict(zip(("hash", "offset", "length"), i, strict=True)) for i in prompt.images]
        keys = {"lora_name": prompt.lora, "cache_salt": prompt.salt, "mm": images}
        query |= {key: value for key, value in keys.items() if value}
        observed = {key: hit for key, pod in self.pods.items() if (hit := pod.observe(prompt))}
        self.records.append(query | {"tokens": prompt.tokens, "observed": observed})


def simulate(fleet, r):
    pods = list(fleet.pods.values())
    sizes = [g.block * k for p in pods for g in p.layout.groups for k in (1, p.layout.cpu_chunk)]
    sizes += [pod.scheduler.hash_block_size for pod in pods]
    traffic = Traffic(r, sorted(set(sizes) - {0}), pods[0].layout.keys)
    reset_at = r.randrange(QUERIES // 3, QUERIES * 2 // 3)
    for number in range(QUERIES):
        prompt, home = traffic.draw()
        fleet.ask(f"q{number}", prompt)
        if r.random() < 0.6:
            home, reply = r.choice([home, r.randrange(3)]), traffic.words(1, 40)
            traffic.served.append((prompt, reply, home))
            for pod in r.choice([[pods[home]], [pods[home]] * 2, pods, pods]):
                pod.submit(prompt, reply)
        if number % 80 == 50:  # more decoding than the cache has room for, so that it preempts
            for _ in range(24):
                pods[number // 80].submit(traffic.draw()[0], traffic.words(60, 90))
        if r.random() < 0.1:
            r.choice(pods).abort()
        if number == reset_at:
            fleet.drain()
            for pod in pods if pods[0].layout.reset_cpu else [r.choice(pods)]:
                assert pod.scheduler.reset_prefix_cache(reset_connector=pod.layout.reset_cpu)
        fleet.step(r.choice([1, 1, 2, 4, 12, 25]))  # never 0: events are only sent by a step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=", ".join(LAYOUTS))
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_intermixed_args()
    if unknown := set(args.layouts) - set(LAYOUTS):
        parser.error(f"unknown layouts: {', '.join(sorted(unknown))}")
    folder = str(Path(sys.prefix).parent / "model")
    model = ModelConfig(folder, skip_tokenizer_init=True, max_model_len=1024, enforce_eager=True)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.layouts or LAYOUTS:
        r = random.Random(f"{name} {args.seed}")
        fleet = Fleet(model, LAYOUTS[name], r)
        simulate(fleet, r)
        lines = "".join(json.dumps(record) + "\n" for record in fleet.records)
        (args.folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 1, mtime=0))


if __name__ == "__main__":
    main()
