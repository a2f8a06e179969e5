"""The admin key that kvfold makes when the settings name none."""

import contextlib
import logging
import os
import secrets
import tempfile
from pathlib import Path

from ...config import Settings

log = logging.getLogger(__name__)


def admin_key_for(settings: Settings) -> str:
    """Return the admin key. One made earlier is used again, so that scripts outlive a restart."""
    if settings.admin_key is not None:
        return settings.admin_key
    try:
        file = key_file()
        key = _read(file) or _write(file)
    except (OSError, RuntimeError) as error:  # the second says that there is no home
        log.warning("the admin key cannot be kept (%s); set `admin_key`", error)
        return secrets.token_urlsafe()
    log.info("the admin key is in %s", file)
    return key


def key_file() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "kvfold/admin.key"


def _read(file: Path) -> str | None:
    """Return the file's key. One that others could have read or written is deleted instead."""
    try:
        status, key = file.stat(), file.read_text("utf-8-sig", "replace").strip()
    except FileNotFoundError:
        return None
    if key and status.st_uid == os.geteuid() and not status.st_mode & 0o077:
        return key
    log.warning("%s was empty or open to others, and gets a new key", file)
    file.unlink(missing_ok=True)
    return None


def _write(file: Path) -> str:
    """Save a new key and return it. Gateways that start together all get the first one's."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as new:
        print(secrets.token_urlsafe(), file=new, flush=True)
        with contextlib.suppress(FileExistsError):
            os.link(new.name, file)
    return file.read_text().strip()
