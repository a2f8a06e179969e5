"""`kvfold replay`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ..decoder.log import LogError, read_log

CHECK_FAILED = 1


def replay(
    log: Annotated[
        Path, Argument(help="An event log: JSON Lines, plain, .gz or .zst; - is stdin.")
    ],
    check: Annotated[
        bool, Option("--check", help="Exit 1 unless every prediction equals the engine's answer.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print each query's score reply.")] = False,
) -> None:
    """Run a captured event log through the index, and answer its queries."""
    from ..replay.player import Player

    player = Player()
    for reply in player.play(read_log(log)):
        if as_json:
            print(json.dumps(reply))
    if not (player.streams or player.queries):
        raise LogError(f"{log}: it has no pods, batches or queries")

    tally = player.tally
    summary = sys.stderr if as_json else sys.stdout
    print(f"{player.batches} batches, {player.queries} queries", file=summary)
    for stream in player.streams:
        cache = stream.cache
        held = ", ".join(f"{count} {medium}" for medium, count in cache.blocks.items()) or "no"
        faults = f"{stream.gaps} gaps, {stream.malformed_batches} malformed batches"
        print(f"pod {cache.name!r} rank {cache.dp_rank}: {held} blocks, {faults}", file=summary)
    if tally.answers:
        wrong = f"{tally.over} over, {tally.under} under"
        print(f"{tally.exact} of {tally.answers} answers exact, {wrong}", file=summary)
    if tally.unmatched_results:
        print(f"{tally.unmatched_results} results had no recent query to compare", file=summary)

    if check and not tally.answers:
        raise LogError(f"{log}: no query has an `observed` answer, so there is nothing to check")
    if check and tally.exact < tally.answers:
        print(*tally.examples, sep="\n", file=sys.stderr)
        raise Exit(CHECK_FAILED)
