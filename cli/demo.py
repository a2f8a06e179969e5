"""`kvfold demo`."""

import json
import logging
import shlex
import signal
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ..replay.demo.demo import Results


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave it up, with its dashboard, until Ctrl-C.")
    ] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The gateway's.", show_default="any free one")
    ] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
) -> None:
    """Compare kvfold with round-robin on simulated pods. Needs no GPU and no download."""
    import asyncio

    import uvloop

    from ..replay.demo.demo import EXAMPLE_CHAT, demonstrating
    from ..replay.demo.traffic import TrafficError

    async def run() -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with demonstrating(lambda step: typer.echo(step, err=True), port) as (results, url):
            curl = _curl(url, EXAMPLE_CHAT)
            if as_json:
                kept = {"url": url, "curl": curl} if keep else {}
                typer.echo(json.dumps({"simulated": True, **asdict(results), **kept}))
            else:
                typer.echo(_table(results))
                if keep:
                    typer.echo(f"\nSend this twice, and watch x-kvfold-hit-tokens:\n\n{curl}\n")
                else:
                    typer.echo("To see it on the dashboard: make demo ARGS=--keep, or demo --keep")
                typer.echo(f"A report of this run: {Path(results.report).as_uri()}")
            if keep:
                typer.echo(f"The gateway and its dashboard are at {url}; Ctrl-C stops it", err=True)
                await asyncio.Event().wait()

    logging.getLogger("kvfold").setLevel(logging.WARNING)
    try:
        uvloop.run(run())
    except asyncio.CancelledError:
        raise typer.Exit(0 if keep else 128 + signal.SIGINT) from None
    except TrafficError as error:
        typer.echo(f"kvfold: the demo failed: {error}", err=True)
        raise typer.Exit(1) from None


def _curl(url: str, body: object) -> str:
    options = ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
    return shlex.join(["curl", "-i", f"{url}/v1/chat/completions", *options])


def _table(results: "Results") -> str:
    requests = results.outcomes[0].requests
    lines = [
        f"\nSimulated: {results.pods} pods, {results.chats} chats, {requests} requests a policy."
        " The gateway is real.\n",
        f"{'policy':<12}{'hit rate':>10}{'TTFT mean':>12}{'TTFT p50':>12}{'TTFT p99':>12}",
    ]
    for outcome in results.outcomes:
        times = (outcome.ttft_mean, outcome.ttft_p50, outcome.ttft_p99)
        columns = "".join(f"{seconds * 1000:>9.0f} ms" for seconds in times)
        lines.append(f"{outcome.policy:<12}{outcome.hit_ratio:>10.1%}{columns}")
    lines.append(
        f"\nkvfold predicted the pod's cached_tokens exactly for {results.exact_predictions}"
        f" of {requests} requests."
    )
    return "\n".join(lines)
