"""Time to the first token with a tier whose disk is slower than computing, and with no tier.

Two vLLM pods run SmolLM2 on the CPU, one request at a time, and only one has the connector. Both
get the same new prompts, which the tier writes to its disk, and take turns to go first. The pool
holds few of them. Then both get the prompts again, with their own caches emptied.

A reply with any `cached_tokens`, or a missed "must", gives exit status 1.
"""

import argparse
import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.evicted import KEEP_FREED_MEMORY, evicted
from benchmarks.measure import Row, WrongAnswer, interleaved, run_and_judge
from tests.inference.pods import connector_flags, cpu_pods, new_prompt
from tests.tier.disk.rig import MIB, DiskTier

TOKENS = 1000  # 44 MiB
POOL_BYTES = 128 * MIB
SPARE_PROMPTS = 3  # which fault the pods' memory in, and then push the last prompts out of the pool
READ_DELAY_S = 6  # for each read, which leaves under 3 MB/s


def run(rounds: int, folder: Path) -> list[Row]:
    tier = DiskTier(folder, size=POOL_BYTES, disk_size=64 * MIB * (rounds + 2 * SPARE_PROMPTS))
    tier.delay(preadv=READ_DELAY_S)
    try:
        flags = connector_flags(tier.start())
        with cpu_pods("smollm2", 2, folder, 128, 2048, first_flags=flags) as pods:

            def compare(prompts: list[list[int]]) -> list[list[float]]:
                runs = {pod.url: partial(evicted, pod, iter(prompts), 0) for pod in pods}
                return list(interleaved(len(prompts), runs).values())

            prompts = [new_prompt(TOKENS) for _ in range(rounds)]
            compare([new_prompt(TOKENS) for _ in range(SPARE_PROMPTS)])
            new = compare(prompts)
            compare([new_prompt(TOKENS) for _ in range(SPARE_PROMPTS)])
            on_disk = compare(prompts)
            if (declined := tier.status().fetches.declined_fetches) < rounds:
                raise WrongAnswer(f"the tier declined only {declined} of {rounds} hits on disk")
    finally:
        tier.kill()
    return [Row("on the slow disk", *on_disk, must=1.05), Row("new, and written to it", *new)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=14)
    if (rounds := parser.parse_args().rounds) < 1:
        parser.error("--rounds must be 1 or more")
    print(f"TTFT of {TOKENS:,} tokens in ms, with the tier against without: median (range)")
    with patch.dict(os.environ, KEEP_FREED_MEMORY):
        run_and_judge(partial(run, rounds))


if __name__ == "__main__":
    main()
