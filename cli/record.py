"""`kvfold record`."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..config import ConfigError, Settings, load_settings
from . import logs, options
from .process import CHECK_FAILED, allow_many_files, stop_event

log = logging.getLogger(__name__)

MAX_WAIT_S = 5.0  # nothing is being routed, so events may wait for the disk
POLL_S = 0.25


def record(
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="FILE", help="Ending in .gz or .zst compresses it."),
    ],
    pod: options.Pods = None,
    config: options.ConfigFile = None,
    max_bytes: Annotated[
        str | None, Option(metavar="SIZE", help="Then begin a new file.", show_default="1GiB")
    ] = None,
    keep: Annotated[
        int | None, Option(metavar="N", help="Older files to keep.", show_default="all")
    ] = None,
) -> None:
    """Write pods' KV events to a log until Ctrl-C, starting with what they can still replay."""
    import uvloop

    settings = load_settings(
        config, pods=pod or None, record=output, record_max_bytes=max_bytes, record_keep=keep
    )
    if not settings.pods:
        raise ConfigError("there is nothing to record; give --pod URL or --config FILE")
    logs.set_format(settings.log_format)
    allow_many_files()
    if not uvloop.run(_record(settings)):
        raise Exit(CHECK_FAILED)


async def _record(settings: Settings) -> bool:
    """Record until stopped, and return whether no record was lost."""
    stop = stop_event()

    from ..decoder.log_file import LogFile
    from ..indexer.events.subscriber import Subscriber
    from ..indexer.service.indexer import Indexer
    from ..indexer.storage.recorder import Recorder
    from ..router.fleet.fleet import Fleet
    from ..router.fleet.prober import Prober
    from ..router.net import tls
    from ..router.net.upstream import ConnectionPool

    with contextlib.closing(ConnectionPool(tls.for_pods(settings))) as pool:
        assert settings.record
        file = LogFile(settings.record, settings.record_keep)
        recorder = Recorder(file, settings.record_max_bytes, MAX_WAIT_S)
        indexer, prober = Indexer(settings, Subscriber(), recorder=recorder), Prober(pool)
        fleet = Fleet(indexer, prober, settings.pod_api_key)
        try:
            for config in settings.pods:
                fleet.add(config)
            log.info("recording to %s; Ctrl-C ends it", settings.record)
            while not (stop.is_set() or recorder.is_pipe_broken):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), POLL_S)
        finally:
            await prober.close()
            indexer.close()
    for entry in fleet.status():
        label = f"pod {entry.name} rank {entry.dp_rank}"
        if entry.last_seq is None:
            log.warning("%s: no event came; `kvfold doctor` finds out why", label)
        else:
            log.info("%s: recorded up to batch %d", label, entry.last_seq)
    return not recorder.status().losses
