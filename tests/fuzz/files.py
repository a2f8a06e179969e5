"""Event logs and snapshots."""

import contextlib
import gzip
import os
from pathlib import Path

from kvfold.decoder.lines import LogError, zstd
from kvfold.decoder.log import read_log
from kvfold.decoder.records import BatchRecord, TierBatchRecord
from kvfold.indexer import PrefixIndex
from kvfold.indexer.core import snapshot
from kvfold.replay.log.inspect import describe_event, events_in
from kvfold.replay.log.player import Player
from kvfold.replay.log.summary import summary
from tests.fuzz.events import check
from tests.indexer.storage.test_snapshot import HEALED, KEYED, VERSION_1, history, sealed
from tests.samples import DATA


def log_seeds():
    whole = gzip.decompress((DATA / "logs/version-1.jsonl.gz").read_bytes())
    lines = [line for line in whole.splitlines(keepends=True) if len(line) < 3000]
    head = [line for line in lines if line.startswith((b'{"kind":"pod"', b'{"kind":"tier"'))]
    short = [b"".join([*lines[:2], *head[:3], *lines[at : at + 3]]) for at in range(len(lines))]
    text = short[len(short) // 2]
    packed = [gzip.compress(text), zstd.compress(text), text.decode().encode("utf-16")]
    return [*short, *packed, b"".join(packed[:2]), text[:-20] + text.replace(b"\n", b"")]


def log(data):
    with os.fdopen(os.memfd_create("log"), "wb", 0) as file, contextlib.suppress(LogError):
        file.write(data)
        placed = list(read_log(Path(f"/proc/self/fd/{file.fileno()}")))
        for _, record in placed:
            if isinstance(record, BatchRecord | TierBatchRecord):
                list(map(describe_event, events_in(record)))
        list((player := Player()).play(placed))
        list(summary(player))
        player.log.history(player.now)


def snapshot_seeds():
    return [VERSION_1.read_bytes()[:-32]]


def saved(data):
    """The checksum is made right, or nothing would get past it."""
    try:
        seed, pods = snapshot.decode(sealed(data))
    except snapshot.SnapshotError:
        return
    index = PrefixIndex(max_blocks_per_pod=16, seed=seed)
    for each in pods:
        pod = index.add_pod(each.name, each.model)
        try:
            pod.load(each.blocks)
        except ValueError:
            assert not pod.blocks
        index.score(each.model, KEYED)
        for payload in reversed(history()):
            pod.apply(payload)
        check(index, pod, [KEYED, KEYED._make([HEALED, None, None, ()])])
