"""The progress bar of commands that read logs."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path


@contextlib.contextmanager
def reading(
    logs: list[Path], title: str, *, is_shown: bool = True
) -> Iterator[Callable[[int], object]]:
    """Show a progress bar on a terminal, and yield a function that advances it by bytes read."""
    if not (is_shown and sys.stderr.isatty()):
        yield int
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    is_known = all(str(path) != "-" and path.is_file() for path in logs)
    total = sum(path.stat().st_size for path in logs) if is_known else None
    columns = *Progress.get_default_columns(), DownloadColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total))
