"""All that kvfold promises, a line for each thing. `python -m tests.public` prints it."""

import asyncio
import enum
import importlib
import inspect
import json
import re

import httpx
import typer
from prometheus_client import generate_latest

from kvfold import cli
from kvfold.config import GroupConfig, MediumWeights, ModelConfig, PodConfig, Settings, TenantConfig
from kvfold.indexer import PrefixIndex
from kvfold.router.app.app import create_app
from kvfold.router.app.server import serving
from kvfold.tier.metrics import TierCollector
from kvfold.tier.protocol import Counters, PullStatus, StatusWithDisk

MODULES = ("decoder", "indexer", "config", "cext.fold")
SETTINGS = (Settings, PodConfig, GroupConfig, ModelConfig, MediumWeights, TenantConfig)
MEMBERS = {  # beyond its constructor's arguments
    "PrefixIndex": "add_pod remove_pod score set_weights",
    "PodCache": "apply clear blocks name model dp_rank",
    "Hit": "pod hit_tokens by_medium score",
    "Bitmap": "set test count_leading_ones __len__ __eq__ __and__ __or__",
}
POD = PrefixIndex().add_pod("a", "m")
MADE_BY_KVFOLD = ("PodCache", "Hit")


def names():
    for module in (importlib.import_module(f"kvfold.{name}") for name in MODULES):
        for name in module.__all__:
            yield module.__name__, name, getattr(module, name)


def commands(command=None, words=("kvfold",)):
    command = command or typer.main.get_command(cli.app)
    yield " ".join(words), command
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, (*words, name))


def flags(command):
    spellings = (opt for each in command.params for opt in each.opts + each.secondary_opts)
    return [opt for opt in spellings if opt.startswith("-")]


def routes():
    for path, methods in create_app(Settings()).openapi()["paths"].items():
        for method, entry in methods.items():
            yield method.upper(), path, entry


def _arguments(function):
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # a property, or a slot of an extension type
        return ""
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


async def metrics():
    pod = {"model": "m", "events": "ipc://unused", "tier": "ipc://unused-tier"}
    async with (
        serving(Settings(port=0, pods=[pod])) as url,
        httpx.AsyncClient(trust_env=False) as http,
    ):
        page = (await http.get(f"{url}/metrics")).text
    status = StatusWithDisk(0, 0, 0, [], Counters(), PullStatus("", 0))
    page += generate_latest(TierCollector(lambda: status)).decode()
    return re.findall(r"^# TYPE (.*)", page, re.MULTILINE)


def lines():
    for module, name, thing in names():
        is_enum = isinstance(thing, enum.EnumType)
        is_bare = is_enum or name in MADE_BY_KVFOLD or thing in SETTINGS
        yield f"python {module}.{name}{'' if is_bare else _arguments(thing)}"
        if is_enum:
            yield from (f"python {module}.{name}.{member.name}" for member in thing)
        for member in MEMBERS.get(name, "").split():
            arguments = _arguments(getattr(POD if name == "PodCache" else thing, member))
            yield f"python {module}.{name}.{member}{'' if '__' in member else arguments}"
    for words, command in commands():
        yield from (f"command {words} {flag}".strip() for flag in ("", *flags(command)))
    for method, path, entry in routes():
        yield f"route {method} {path}"
        queries = [each["name"] for each in entry.get("parameters", ()) if each["in"] == "query"]
        yield from (f"route {method} {path} ?{name}" for name in queries)
    yield from (f"metric {each}" for each in asyncio.run(metrics()))
    for model in SETTINGS:
        for key, field in model.model_fields.items():
            default = field.get_default(call_default_factory=True)
            shown = f" = {json.dumps(default)}" if isinstance(default, str | int | float) else ""
            yield f"setting {model.__name__}.{key}{shown}"


if __name__ == "__main__":
    print(*lines(), sep="\n")
