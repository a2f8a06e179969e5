"""`kvfold replay`."""

import json
import logging
import sys
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ..config import ConfigError, Settings, load_settings
from ..decoder.log import LogError, read_log
from . import options, progress
from .logs import printable
from .process import CHECK_FAILED, check_files, show_dashboard_link, stop_event

if TYPE_CHECKING:
    from ..replay.log.player import Player, Reply
    from ..replay.log.timeline import Timeline
    from ..replay.log.times import Moment

log = logging.getLogger(__name__)


def replay(
    logs: options.Logs,
    check: Annotated[
        bool, Option("--check", help="Exit 1 unless every prediction equals the engine's answer.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print each query's score reply.")] = False,
    until: Annotated[
        str | None, Option(metavar="TIME", help="Stop at a `t` of the log, +5m, or a date.")
    ] = None,
    weight: Annotated[
        list[str] | None, Option(metavar="MEDIUM=W", help="Another weight, as in CPU=0.5.")
    ] = None,
    serve: Annotated[
        bool, Option("--serve", help="Then show it, over REST and on the dashboard.")
    ] = False,
    config: options.ConfigFile = None,
    host: options.Host = None,
    port: options.Port = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
) -> None:
    """Run captured event logs through the index, and answer their queries."""
    from ..replay.log.summary import summary
    from ..replay.log.times import parse_moment

    if not serve and (host or port is not None):
        raise ConfigError("--host and --port need --serve")
    load = partial(load_settings, config, host=host, port=port)
    settings = load(tokenizer=tokenizer, chat_template=chat_template)
    if weight:
        weights = settings.medium_weights.model_dump() | dict(map(_weight, weight))
        settings.medium_weights = load(medium_weights=weights).medium_weights
    moment, timeline = parse_moment(until) if until else None, None
    if serve:
        from ..replay.log.timeline import Timeline

        check_files(settings)
        timeline = Timeline(settings, logs)

    def on_reply(reply: "Reply") -> None:
        if as_json:
            print(json.dumps(reply))

    with progress.reading(
        logs, "Replaying", is_shown=not (as_json and sys.stdout.isatty())
    ) as advance:
        play = timeline.play if timeline else partial(_play, settings, logs)
        player = play(moment, advance, on_reply)

    names, tally = ", ".join(map(str, logs)), player.tally
    if not (player.publishers.seen or player.counts["queries"]):
        hint = " by then; a span from its start is written as +90s" if until else ""
        raise LogError(f"{names}: it has no pods, batches or queries{hint}")
    for line in summary(player):
        print(printable(line), file=sys.stderr if as_json else sys.stdout, flush=True)
    if check and not tally.answers:
        raise LogError(f"{names}: no query has an `observed` answer, so there is nothing to check")
    if has_failed := check and tally.exact < tally.answers:
        print(*tally.examples, sep="\n", file=sys.stderr)
    if timeline:
        import uvloop

        del player  # so that its index is freed when another moment is shown
        uvloop.run(_serve(settings, timeline))
    if has_failed:
        raise Exit(CHECK_FAILED)


def _play(
    settings: Settings,
    logs: list[Path],
    until: "Moment | None",
    on_read: Callable[[int], object],
    on_reply: Callable[["Reply"], None],
) -> "Player":
    from ..replay.log.player import Player
    from ..replay.log.times import up_to

    player, each = Player(settings), (read_log(path, on_read) for path in logs)
    for reply in player.play(up_to(until, each) if until else chain.from_iterable(each)):
        on_reply(reply)
    return player


def _weight(text: str) -> tuple[str, str]:
    medium, equals, weight = text.partition("=")
    if not equals:
        raise ConfigError(f"--weight: write {text!r} as MEDIUM=WEIGHT, such as CPU=0.5")
    return medium.strip().upper(), weight


async def _serve(settings: Settings, timeline: "Timeline") -> None:
    from ..replay.log.serve import serving_replay

    stop = stop_event()
    async with serving_replay(settings, timeline) as (url, admin_key):
        log.info("listening on %s", url)
        show_dashboard_link(url, settings, admin_key)
        await stop.wait()
