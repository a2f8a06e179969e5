"""The disk level's flags of `kvfold tier`, and its lines in `kvfold tier status`."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import ByteSize
from typer import Option

from ..config import ConfigError

if TYPE_CHECKING:
    from ..tier.protocol import StatusWithDisk
    from ..tier.source import OpenLevel

DRIVE_WRITES_PER_DAY = 3

Disk = Annotated[str | None, Option(help="Keep chunks in this folder too, across restarts.")]
DiskSize = Annotated[str | None, Option(help="The most that --disk may hold, such as 500GiB.")]
DiskWrites = Annotated[
    str | None,
    Option(help=f"The write budget: by default {DRIVE_WRITES_PER_DAY} times --disk-size."),
]


def open_disk(
    folder: str | None, size: str | None, writes: str | None, parse: Callable[[str, str], int]
) -> "OpenLevel | None":
    """Check the flags and lock the folder. `parse(text, flag)` reads a size."""
    if folder is None:
        if size is not None or writes is not None:
            raise ConfigError("--disk-size and --disk-writes-per-day need --disk")
        return None
    if not folder:
        raise ConfigError("--disk needs a folder's path")
    if size is None:
        raise ConfigError("--disk needs --disk-size, such as --disk-size 500GiB")
    from ..tier.disk.folder import Folder
    from ..tier.disk.level import DiskLevel
    from ..tier.protocol import TierError

    limit = parse(size, "--disk-size")
    per_day = DRIVE_WRITES_PER_DAY * limit
    if writes is not None:
        per_day = parse(writes, "--disk-writes-per-day")
    try:
        opened = Folder(Path(folder))
    except TierError as error:
        raise ConfigError(str(error)) from None
    volume = os.statvfs(opened.path)
    if 0 < (capacity := volume.f_blocks * volume.f_frsize) < limit:
        sizes = f"{_readable(limit)}, and the file system of {folder} has {_readable(capacity)}"
        raise ConfigError(f"--disk-size asks for {sizes}; give a smaller one")
    return partial(DiskLevel, opened, limit, per_day)


def describe_disk(status: "StatusWithDisk") -> list[str]:
    disk, counters, fetches = status.disk, status.disk.counters, status.fetches
    rate = disk.read_bytes_per_second
    lines = [
        f"disk: {_readable(disk.used_bytes)} of {_readable(disk.size_bytes)} used, "
        f"{disk.chunks:,} chunks in {disk.files:,} files, {counters.bad_files:,} bad files deleted",
        f"  read {_readable(counters.read_bytes)}, at "
        f"{_readable(rate) + ' a second' if rate else 'a rate not yet known'}; "
        f"{fetches.fetches:,} fetches, {fetches.declined_fetches:,} left to the engine",
        f"  wrote {_readable(counters.written_bytes)}, {_readable(disk.write_budget_bytes)} of "
        f"budget left; {counters.dropped_chunks:,} chunks dropped, "
        f"{counters.write_errors:,} errors",
    ]
    if disk.unread_files:
        lines.append(f"  {disk.unread_files:,} files are yet to be recovered")
    return lines


def _readable(size: int) -> str:
    return ByteSize(size).human_readable()
