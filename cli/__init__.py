"""The `kvfold` command. Each subcommand imports what it needs only when it runs."""

import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ..config import ConfigError
from ..decoder.log import LogError
from .demo import demo
from .replay import replay
from .serve import serve
from .simulate import simulate
from .tier import tier

BAD_INPUT = 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (serve, demo, replay, simulate):
    app.command()(command)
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
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kvfold").setLevel(logging.INFO)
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
    sys.exit(status)


def _refuse(message: str) -> int:
    print("kvfold:", *message.splitlines(), file=sys.stderr)
    return BAD_INPUT
