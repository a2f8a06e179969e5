"""`kvfold replay`."""

import json
import logging
import sys
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ..config import ConfigError, Settings, load_settings
from ..decoder.log import LogError, read_log
from . import options, progress
from .logs import printable
from .process import CHECK_FAILED, check_files, show_dashboard_link, stop_event

if TYPE_CHECKING:
    from ..replay.log.player import Player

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
        bool, Option("--serve", help="Then show that moment, over REST and on the dashboard.")
    ] = False,
    config: options.ConfigFile = None,
    host: options.Host = None,
    port: options.Port = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
) -> None:
    """Run captured event logs through the index, and answer their queries."""
    from ..replay.log.player import Player
    from ..replay.log.summary import summary
    from ..replay.log.times import parse_moment, up_to

    if not serve and (host or port is not None):
        raise ConfigError("--host and --port need --serve")
    load = partial(load_settings, config, host=host, port=port)
    settings = load(tokenizer=tokenizer, chat_template=chat_template)
    if weight:
        weights = settings.medium_weights.model_dump() | dict(map(_weight, weight))
        settings.medium_weights = load(medium_weights=weights).medium_weights
    if serve:
        check_files(settings)
    moment, player = parse_moment(until) if until else None, Player(settings)
    with progress.reading(
        logs, "Replaying", is_shown=not (as_json and sys.stdout.isatty())
    ) as advance:
        each = (read_log(path, advance) for path in logs)
        for reply in player.play(up_to(moment, each) if moment else chain.from_iterable(each)):
            if as_json:
                print(json.dumps(reply))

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
    if serve:
        import uvloop

        uvloop.run(_serve(settings, player))
    if has_failed:
        raise Exit(CHECK_FAILED)


def _weight(text: str) -> tuple[str, str]:
    medium, equals, weight = text.partition("=")
    if not equals:
        raise ConfigError(f"--weight: write {text!r} as MEDIUM=WEIGHT, such as CPU=0.5")
    return medium.strip().upper(), weight


async def _serve(settings: Settings, player: "Player") -> None:
    from ..replay.log.serve import serving_replay

    stop = stop_event()
    async with serving_replay(settings, player) as (url, admin_key):
        log.info("listening on %s", url)
        show_dashboard_link(url, settings, admin_key)
        await stop.wait()
