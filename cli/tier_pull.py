"""The flags of `kvfold tier` for pulls between nodes, and their lines in `kvfold tier status`."""

import ipaddress
from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import ByteSize
from typer import BadParameter, Option

from ..config import ConfigError

if TYPE_CHECKING:
    from ..tier.protocol import PullStatus
    from ..tier.source import OpenPeers

PullListen = Annotated[
    str | None,
    Option(help="Turn pulls between nodes on, and answer peers at this IP:PORT. All use one port."),
]
PullPeers = Annotated[
    list[str] | None,
    Option(help="The addresses or networks to pull from, such as 10.0.0.0/24,10.0.1.7."),
]
PullKeyFile = Annotated[str | None, Option(help="Holds the key that all peers share.")]


def open_peers(
    listen: str | None, peers: list[str] | None, key_file: str | None, engines_key_file: str | None
) -> "OpenPeers | None":
    """Check the flags, and that Mooncake can be loaded."""
    if listen is None:
        if peers or key_file is not None:
            raise ConfigError("--pull-peers and --pull-key-file need --pull-listen")
        return None
    from ..tier.access import HOW_TO_MAKE, read_key
    from ..tier.protocol import TierError
    from ..tier.pull import transfer_engine
    from ..tier.pull.pulls import Pulls
    from ..tier.pull.settings import PullSettings, parse_address

    try:
        host, port = parse_address(listen.removeprefix("tcp://"))
    except ValueError:
        why = f"{listen!r} is not IP:PORT, with the address at which peers reach this tier"
        raise BadParameter(why, param_hint="'--pull-listen'") from None
    if not peers:
        raise ConfigError("--pull-listen needs --pull-peers, such as --pull-peers 10.0.0.0/24")
    try:
        networks = tuple(ipaddress.ip_network(each.strip()) for each in ",".join(peers).split(","))
    except ValueError as error:
        raise BadParameter(str(error), param_hint="'--pull-peers'") from None
    if key_file is None:
        raise ConfigError(f"--pull-listen needs --pull-key-file; {HOW_TO_MAKE}")
    try:
        key = read_key(key_file, "--pull-key-file")
        if engines_key_file and key.is_same_as(read_key(engines_key_file, "--key-file")):
            raise TierError("--pull-key-file needs a key of its own, or every peer could store")
        transfer_engine.load()
    except TierError as error:
        raise ConfigError(str(error)) from None
    return partial(Pulls, PullSettings(host, port, networks, key))


def describe_pulls(pull: "PullStatus") -> list[str]:
    counters, fetches = pull.counters, pull.fetches
    sizes = counters.read_bytes, counters.served_bytes, pull.read_bytes_per_second
    read, served, rate = (ByteSize(each).human_readable() for each in sizes)
    return [
        f"pulls: on {pull.host}, port {pull.port}; {pull.peers:,} sources known, {served} served",
        f"  pulled {read}, at "
        f"{rate + ' a second' if pull.read_bytes_per_second else 'a rate not yet known'}; "
        f"{fetches.fetches:,} fetches, {fetches.declined_fetches:,} left to the engine",
        f"  {counters.failed_reads:,} reads failed, {fetches.late_reads:,} were late and "
        f"{counters.corrupt_reads:,} corrupt; {counters.refused_sources:,} sources were not peers",
    ]
