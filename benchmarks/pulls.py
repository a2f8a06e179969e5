"""Time to the first token of a prompt that another node has, with that node named and without.

Two vLLM pods run SmolLM2 on the CPU, one request at a time. Each has a tier, in a network namespace
of its own, and Mooncake's TCP joins the two. In each round the second pod gets two new prompts,
and only one of them names the first pod's tier, which holds it. The link is first slower than
computing, and then as fast as it goes. Other `cached_tokens` than expected, or a missed "must",
give exit status 1.
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.evicted import KEEP_FREED_MEMORY
from benchmarks.measure import Row, WrongAnswer, interleaved, run_and_judge
from tests.inference.nodes import Node, pulling_from, two_nodes
from tests.inference.pods import BLOCK, ask, new_prompt
from tests.servers import wait_until

TOKENS = 1000
HIT = (TOKENS - 1) // BLOCK * BLOCK
FAST_ROUNDS = 4


def first_token_ms(source: Node, puller: Node, hit: int, *, is_named: bool) -> float:
    """Both kinds of prompt are computed by the source first, so that all else is equal."""
    prompt, fields = new_prompt(TOKENS), pulling_from(source.tier.name) if is_named else {}
    ask(source.pod, prompt, max_tokens=1)
    start = time.perf_counter()
    cached = ask(puller.pod, prompt, max_tokens=1, **fields).cached
    elapsed = time.perf_counter() - start
    if cached != hit:
        raise WrongAnswer(f"the pod had {cached} tokens cached, and should have had {hit}")
    return 1000 * elapsed


def run(rounds: int, link_bytes_per_s: float, folder: Path) -> list[Row]:
    with (
        patch.dict(os.environ, KEEP_FREED_MEMORY),
        two_nodes("smollm2", folder, 128, 2048) as (source, puller),
    ):
        measure = partial(first_token_ms, source, puller)

        def compare(rounds: int, hit: int) -> list[list[float]]:
            named, alone = partial(measure, hit, is_named=True), partial(measure, 0, is_named=False)
            return list(interleaved(rounds, {"named": named, "alone": alone}).values())

        def is_measured_again(least: float) -> bool:
            ask(puller.pod, new_prompt(2 * BLOCK), max_tokens=1, **pulling_from(source.tier.name))
            return puller.tier.pulls().read_bytes_per_second > least

        measure(0, is_named=False)  # a pod's first request is slower
        puller.tier.network.limit(puller.tier, link_bytes_per_s)
        slow = compare(rounds, 0)  # its first round meets a link of unknown speed
        puller.tier.network.limit(puller.tier, None)
        wait_until(partial(is_measured_again, 2 * link_bytes_per_s), 120)
        fast = compare(FAST_ROUNDS, HIT)
    return [
        Row(f"a link of {link_bytes_per_s / 1e6:g} MB/s", *slow, must=1.05),
        Row("the first of those, before the link was measured", slow[0][:1], slow[1][:1]),
        Row("the link at full speed", *fast),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--link", type=float, default=4, help="the slow link's rate, in MB/s")
    options = parser.parse_args()
    if options.rounds < 1 or not options.link > 0:
        parser.error("--rounds and --link must be above 0")
    print(f"TTFT of {TOKENS:,} tokens in ms, with a source against without: median (range)")
    run_and_judge(partial(run, options.rounds, 1e6 * options.link))


if __name__ == "__main__":
    main()
