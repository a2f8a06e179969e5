"""`kvfold doctor`."""

import asyncio
import contextlib
import json
from collections import Counter
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ..config import ConfigError, PodConfig, Settings, load_settings
from . import options
from .logs import printable
from .process import CHECK_FAILED, allow_many_files

if TYPE_CHECKING:
    from ..doctor.diagnosis import Finding

PODS_AT_ONCE = 16


def doctor(
    pod: options.Pods = None,
    config: options.ConfigFile = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON a check.")] = False,
) -> None:
    """Send each pod a probe twice, follow it all the way, and name what keeps it from a hit."""
    import uvloop

    settings = load_settings(
        config, pods=pod or None, tokenizer=tokenizer, chat_template=chat_template
    )
    if not settings.pods:
        raise ConfigError("there is nothing to examine; give --pod URL or --config FILE")
    allow_many_files()
    counts: Counter[str] = Counter()
    for each, findings in zip(settings.pods, uvloop.run(_examine(settings)), strict=True):
        counts.update(finding.verdict.status for finding in findings)
        for line in (_json_lines if as_json else _text_lines)(each.name, findings):
            print(printable(line))
    if not as_json:
        print(f"{counts['ok']} passed, {counts['fail']} failed, {counts['unknown']} unknown")
    if counts["fail"]:
        raise Exit(CHECK_FAILED)


async def _examine(settings: Settings) -> list[list["Finding"]]:
    from ..doctor.diagnosis import diagnose
    from ..doctor.probing import examine
    from ..router.net import tls
    from ..router.net.upstream import ConnectionPool
    from ..router.rendering.tokenizer import Tokenizer

    slots = asyncio.Semaphore(PODS_AT_ONCE)

    @cache
    def load(source: str, chat_template: Path | None) -> asyncio.Task[Tokenizer]:
        return asyncio.create_task(asyncio.to_thread(Tokenizer.load, source, chat_template))

    async def findings(pod: PodConfig) -> list["Finding"]:
        async with slots:
            return list(diagnose(await examine(pod, settings, pool, load)))

    with contextlib.closing(ConnectionPool(tls.for_pods(settings))) as pool:
        return await asyncio.gather(*map(findings, settings.pods))


def _json_lines(pod: str, findings: list["Finding"]) -> list[str]:
    return [
        json.dumps(
            {"pod": pod, "dp_rank": rank, "check": check, "endpoint": at, **verdict._asdict()}
        )
        for check, rank, at, verdict in findings
    ]


def _text_lines(pod: str, findings: list["Finding"]) -> list[str]:
    lines, has_ranks = [f"pod {pod}"], len({finding.dp_rank for finding in findings}) > 2
    for check, rank, endpoint, (status, detail, fix) in findings:
        name = check.replace("_", " ") + (
            f", rank {rank}" if has_ranks and rank is not None else ""
        )
        place = f"{endpoint}: " if status == "fail" and str(endpoint) not in detail else ""
        lines.append(f"  {status.replace('fail', 'FAIL'):8}{name:20} {place}{detail}")
        lines += [f"{'fix:':>30} {fix}"] if fix else []
    return lines
