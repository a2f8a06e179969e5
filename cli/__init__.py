"""The `kvfold` command. Each subcommand imports what it needs only when it runs."""

import io
import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ..config import ConfigError
from ..decoder.log import LogError
from . import logs
from .demo import demo
from .doctor import doctor
from .drain import drain, uncordon
from .inspect import inspect
from .pod_flags import pod_flags
from .process import BAD_INPUT, collect_less_garbage, drop_unknown_propagators
from .record import record
from .replay import replay
from .report import report
from .serve import serve
from .simulate import simulate
from .tier import tier

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serve, demo, doctor, drain, uncordon, record, report, simulate, replay, inspect):
    app.command()(command)
app.command()(pod_flags)
app.add_typer(tier, name="tier")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvfold {version('kvfold')}")
        raise typer.Exit


@app.callback()
def _kvfold(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A KV-event indexer and prefix-aware router for vLLM."""


def main() -> None:
    collect_less_garbage()
    logs.set_format("text")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("kvfold").setLevel(logging.INFO)
    drop_unknown_propagators()
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="kvfold", standalone_mode=False)
        sys.stdout.flush()
    except (ConfigError, LogError) as error:
        status = _refuse(str(error))
    except typer.TyperException as error:
        status = _refuse(f"{error.format_message()} (see --help)")
    except OSError as error:  # such as a full disk under stdout
        status = _refuse(str(error))
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit flushes again
    collect_less_garbage()  # or the exit would take a tenth of a short command
    sys.exit(status)


def _refuse(message: str) -> int:
    print("kvfold:", *map(logs.printable, message.splitlines()), file=sys.stderr)
    return BAD_INPUT
