"""The options and arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Pods = Annotated[list[str] | None, Option(metavar="URL", help="A vLLM pod. Repeat it for each.")]
ConfigFile = Annotated[Path | None, Option(metavar="FILE", help="Settings, in YAML.")]
Host = Annotated[str | None, Option(help="Listen here.", show_default="127.0.0.1")]
Port = Annotated[int | None, Option(help="Listen here.", show_default="8080")]
Tokenizer = Annotated[
    str | None,
    Option(metavar="NAME_OR_FOLDER", help="Use this one.", show_default="the pod's model's"),
]
ChatTemplate = Annotated[
    Path | None, Option(metavar="FILE", help="The template that the pods were given, if any.")
]
Logs = Annotated[
    list[Path],
    Argument(metavar="LOG...", help="Event logs, in order: plain, gzip or Zstandard. - is stdin."),
]
