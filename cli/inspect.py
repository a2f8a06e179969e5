"""`kvfold inspect`."""

import json
import logging
import sys
from typing import Annotated

from typer import Option

from ..decoder.log import read_log
from ..decoder.records import BatchRecord, TierBatchRecord
from . import options
from .logs import printable

log = logging.getLogger(__name__)


def inspect(
    logs: options.Logs,
    pod: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this pod's, or this tier's.")
    ] = None,
    kind: Annotated[
        list[str] | None,
        Option("--type", metavar="TYPE", help="Only stored, removed, cleared or malformed."),
    ] = None,
    block: Annotated[
        list[str] | None,
        Option("--hash", metavar="HASH", help="Only those that list it, or have it as parent."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print each in full, as JSON.")] = False,
) -> None:
    """Print the KV events in logs, one a line. Each filter may be repeated."""
    from ..replay.log.inspect import describe_event, events_in, mentions, parse_hash, parse_type

    types = set(map(parse_type, kind or ()))
    hashes = {each for text in block or () for each in parse_hash(text)}
    names: set[str] = set()
    is_live = any(str(path) == "-" for path in logs)
    for _, record in (placed for path in logs for placed in read_log(path)):
        if not isinstance(record, BatchRecord | TierBatchRecord):
            continue
        names.add(name := record.pod if isinstance(record, BatchRecord) else record.tier)
        for event in events_in(record) if not pod or name in pod else ():
            if (not types or event["type"] in types) and (not hashes or mentions(event, hashes)):
                print(json.dumps(event) if as_json else printable(describe_event(event, hashes)))
        if is_live:
            sys.stdout.flush()
    for name in set(pod or ()) - names:
        log.warning("no batch is of %r; the log has those of %s", name, sorted(names) or "no pod")
