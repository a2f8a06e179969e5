"""Where a node's tier listens, when no address is given."""

import os
import socket
from pathlib import Path

from ..config import addresses


def usual_addresses() -> list[str]:
    """Return the node's address, and then the user's own if the user has a runtime folder."""
    folder = Path(os.getenv("XDG_RUNTIME_DIR", ""))
    own = [f"ipc://{folder / 'kvfold/tier'}"] if _is_own(folder) else []
    return [addresses.DEFAULT_TIER, *own]


def address_to_serve() -> str:
    """Return the first usual address at which this user may make a socket."""
    return next(filter(_may_create, usual_addresses()), addresses.DEFAULT_TIER)


def running_tier() -> str | None:
    """Return the first usual address at which a tier lets this user in. It may be starting."""
    return next(filter(is_listening, usual_addresses()), None)


def is_listening(address: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(address.removeprefix("ipc://"))
        except OSError:
            return False
    return True


def _is_own(folder: Path) -> bool:
    """Return whether only this user can put a socket there. A pod sends its tier every prompt."""
    try:
        found = folder.stat()
    except OSError:
        return False
    return folder.is_absolute() and found.st_uid == os.geteuid() and not found.st_mode & 0o022


def _may_create(address: str) -> bool:
    folders = Path(address.removeprefix("ipc://")).parents
    return os.access(next(filter(os.path.exists, folders)), os.W_OK | os.X_OK)
