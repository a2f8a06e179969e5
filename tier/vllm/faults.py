"""Keeps the tier's faults out of the engine, which an exception in any of its hooks would end."""

import contextlib
import logging
from collections.abc import Iterator

log = logging.getLogger(__name__)
_logged: set[tuple[str, type]] = set()


@contextlib.contextmanager
def suppress_and_log(work: str) -> Iterator[None]:
    """Log and suppress any exception. Each kind is logged once, as a client may repeat it."""
    try:
        yield
    except Exception as error:
        level = logging.DEBUG if (work, type(error)) in _logged else logging.ERROR
        _logged.add((work, type(error)))
        log.log(level, "%s failed, and the engine goes on without it", work, exc_info=True)
