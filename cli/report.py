"""`kvfold report`."""

import contextlib
import gzip
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Option

from ..config import ConfigError, load_settings
from ..decoder.lines import zstd
from ..decoder.log import LogError, read_log
from . import options, progress
from .logs import printable

if TYPE_CHECKING:
    from ..replay.log.requests import Requests
    from ..replay.report.findings import Findings

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".zst": zstd.open}


def report(
    logs: options.Logs,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Also write it as HTML.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Export the requests as block ids, with no text.")
    ] = None,
    model: Annotated[str | None, Option(help="Look at this base model alone.")] = None,
    config: options.ConfigFile = None,
) -> None:
    """Say why a recording's hit rate is what it is, and what more cache would buy."""
    from ..replay.log.player import Player
    from ..replay.log.requests import Requests
    from ..replay.report.html import as_html
    from ..replay.report.text import as_text

    settings, names = load_settings(config), ", ".join(map(str, logs))
    if output and trace and output.resolve() == trace.resolve():
        raise ConfigError("--output and --trace name the same file")
    with _written(output, "--output") as page, _written(trace, "--trace") as lines:
        found = _analyse(logs, requests := Requests(Player(settings), model=model), lines)
        can_read_again = all(str(path) != "-" and path.is_file() for path in logs)
        if not found.requests and requests.left_out["scores"] and can_read_again:
            requests = Requests(Player(settings), takes_scores=True, model=model)
            found = _analyse(logs, requests, lines)
        if not (found.pods or found.requests):
            ranks = requests.player.publishers.seen_ranks()
            models = ", ".join(map(repr, sorted({rank.target.model for rank in ranks})))
            lack = "no pods or requests"
            if models or requests.left_out["other_models"]:
                lack = f"no model {model!r}" + f", only {models}" * bool(models)
            raise LogError(f"{names}: it has {lack}")
        if lines and not found.requests:
            raise LogError(f"{names}: it has no requests for a trace; `serve --record` logs those")
        if page:
            page.write(as_html(found).encode())
    if as_json:
        print(msgspec.json.encode(found).decode())
    else:
        print(*map(printable, as_text(found)), sep="\n")


def _analyse(logs: list[Path], requests: "Requests", trace: IO[bytes] | None) -> "Findings":
    from ..replay.report.analysis import Analysis

    with progress.reading(logs, "Reading") as advance:
        records = chain.from_iterable(read_log(path, advance) for path in logs)
        return Analysis(requests, trace).run(records)


@contextlib.contextmanager
def _written(path: Path | None, flag: str) -> Iterator[IO[bytes] | None]:
    """Yield a scratch file, which becomes the one at `path` only if the block ends well."""
    if path is None:
        yield None
        return
    if str(path) == "-" or path.is_dir():
        raise ConfigError(f"{flag}: {path} is not the name of a file")
    if _is_a_log(path):
        raise ConfigError(f"{flag}: {path} is an event log, and would be lost")
    try:
        scratch = tempfile.TemporaryFile(dir=None if path.exists() else path.parent)  # noqa: SIM115
    except OSError as error:
        raise ConfigError(f"{flag}: cannot write {path}: {error.strerror}") from None
    with scratch:
        yield scratch
        scratch.seek(0)
        with _OPENERS.get(path.suffix.lower(), open)(path, "wb") as file:
            shutil.copyfileobj(scratch, file)


def _is_a_log(path: Path) -> bool:
    with contextlib.suppress(LogError):
        return path.is_file() and any(read_log(path))
    return False
