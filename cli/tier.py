"""`kvfold tier`, and `kvfold tier status`."""

import math
import signal
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

from pydantic import ByteSize, TypeAdapter
from typer import BadParameter, Context, Option, Typer

from ..config import ConfigError, addresses
from ..config.fields import Size
from .process import allow_many_files
from .tier_disk import Disk, DiskSize, DiskWrites, describe_disk, open_disk
from .tier_pull import PullKeyFile, PullListen, PullPeers, describe_pulls, open_peers

if TYPE_CHECKING:
    from ..tier.protocol import Status

MIN_SIZE = 1 << 20

tier = Typer()
Listen = Annotated[
    str | None,
    Option(
        help=f"Where engines reach it: by default {addresses.DEFAULT_TIER}, or if that cannot be "
        "made, under XDG_RUNTIME_DIR. Over tcp://, no memory is shared and bytes go inline."
    ),
]
KeyFile = Annotated[str | None, Option(help="Holds the shared key, which tcp:// needs.")]


@tier.callback(invoke_without_command=True)
def serve_tier(
    context: Context,
    size: Annotated[str | None, Option(help="Of the pool, such as 8GiB.")] = None,
    listen: Listen = None,
    key_file: KeyFile = None,
    events: Annotated[str | None, Option(help="Publish events here, not where pods ask.")] = None,
    replay: Annotated[str | None, Option(help="Answer requests for past events here.")] = None,
    metrics: Annotated[str | None, Option(help="Serve Prometheus on this HOST:PORT.")] = None,
    socket_mode: Annotated[str, Option(help="Of ipc:// sockets; 660 lets a group in.")] = "600",
    lease_seconds: Annotated[float, Option(help="The longest that one copy may take.")] = 30.0,
    disk: Disk = None,
    disk_size: DiskSize = None,
    disk_writes_per_day: DiskWrites = None,
    pull_listen: PullListen = None,
    pull_peers: PullPeers = None,
    pull_key_file: PullKeyFile = None,
) -> None:
    """Run the CPU cache that a node's pods share."""
    if context.invoked_subcommand:
        context.obj = listen, key_file
        return
    from ..tier.location import address_to_serve
    from ..tier.protocol import TierError
    from ..tier.server import Server, ServerSettings

    listen = address_to_serve() if listen is None else listen
    given = {"--listen": listen, "--events": events, "--replay": replay, "--metrics": metrics}
    bound = {flag: _address(flag, text) for flag, text in given.items() if text is not None}
    if len(set(bound.values())) < len(bound):
        raise ConfigError(f"each of {', '.join(bound)} needs an address of its own")
    if replay and not events:
        raise ConfigError("--replay needs --events")
    if not bound.get("--metrics", "tcp://").startswith("tcp://"):
        raise BadParameter(f"{metrics!r} is not HOST:PORT", param_hint="'--metrics'")
    if socket_mode.removeprefix("0") not in ("600", "660", "666"):
        raise BadParameter(f"{socket_mode!r} is not 600, 660 or 666", param_hint="'--socket-mode'")
    if not 0 < lease_seconds < math.inf:
        raise BadParameter(f"{lease_seconds} is not above 0", param_hint="'--lease-seconds'")
    named = {flag.removeprefix("--"): address for flag, address in bound.items()}
    others = {"key_file": key_file, "socket_mode": int(socket_mode, 8), "lease_s": lease_seconds}
    settings = ServerSettings(_size(size), **named, **others)  # type: ignore[arg-type]
    allow_many_files()
    peers = open_peers(pull_listen, pull_peers, pull_key_file, key_file)
    server = Server(settings, open_disk(disk, disk_size, disk_writes_per_day, _size), peers)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
            signal.signal(number, lambda *_: server.stop())
    try:
        with server:
            server.run()
    except TierError as error:
        raise ConfigError(str(error)) from None


@tier.command()
def status(
    context: Context,
    listen: Annotated[str | None, Option(help="The tier's address.")] = None,
    key_file: KeyFile = None,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON.")] = False,
) -> None:
    """Show what a running tier holds, and who uses it. Exit 1 if it does not answer."""
    import msgspec

    from ..tier import protocol
    from ..tier.access import key_for
    from ..tier.connection import Connection
    from ..tier.location import running_tier

    listen = listen or context.obj[0] or running_tier() or addresses.DEFAULT_TIER
    address = _address("--listen", listen)
    try:
        key = key_for(address, key_file or context.obj[1], "--key-file")
        with closing(Connection(address, key=key)) as connection:
            found = connection.ask(protocol.GetStatus(), protocol.Status)
    except protocol.TierError as error:
        sys.exit(f"kvfold: {error}")
    fields = msgspec.structs.asdict(found)
    print(msgspec.json.encode(fields).decode() if as_json else _describe(found))


def _address(flag: str, text: str) -> str:
    try:
        return addresses.zmq_endpoint(text).replace("tcp://localhost:", "tcp://127.0.0.1:")
    except ValueError as error:
        raise BadParameter(str(error), param_hint=f"'{flag}'") from None


def _size(text: str | None, flag: str = "--size") -> int:
    if text is None:
        raise ConfigError("--size is needed, such as --size 8GiB")
    try:
        size = int(TypeAdapter(Size).validate_python(text))
    except (ValueError, OverflowError):
        size = 0
    if size < MIN_SIZE:
        raise BadParameter(f"{text!r} is not a size of 1MiB or more", param_hint=f"'{flag}'")
    return size


def _describe(found: "Status") -> str:
    from ..tier.protocol import StatusWithDisk

    used, size = (ByteSize(each).human_readable() for each in (found.used_bytes, found.size_bytes))
    counters = found.counters
    lines = [
        f"{used} of {size} used, {found.leases} leases, {counters.evicted_chunks:,} chunks evicted",
        f"{counters.hit_tokens:,} of {counters.lookup_tokens:,} tokens looked up were found",
    ]
    if isinstance(found, StatusWithDisk):
        lines += describe_disk(found)
    if found.pull:
        lines += describe_pulls(found.pull)
    for each in found.namespaces:
        chunks = f"{each.chunks:,} chunks of {each.chunk_tokens} tokens"
        lines.append(f"\n{each.model!r}, namespace {each.namespace}: {chunks}")
        lines.append(
            f"  {each.tokens:,} tokens held; the pool has room for {each.capacity_tokens:,}"
        )
        sockets = next((client.events for client in each.clients if client.events), None)
        published = (
            f"on {sockets.events}, replay on {sockets.replay or 'none'}" if sockets else "off"
        )
        lines.append(f"  events {published}")
        for client in each.clients:
            role = "lookups" if client.rank is None else f"rank {client.rank}, {client.transport}"
            lines.append(f"  {client.instance!r}: {role}")
    return "\n".join(lines)
