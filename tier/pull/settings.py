"""Where a tier answers its peers, and which of them it may connect to."""

import ipaddress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from ...config import addresses
from ..access import SharedKey

Host = IPv4Address | IPv6Address


@dataclass(frozen=True)
class PullSettings:
    host: Host
    port: int  # the same for the whole fleet
    peers: tuple[IPv4Network | IPv6Network, ...]
    key: SharedKey

    def peer_at(self, text: str) -> Host | None:
        """Return the host of that HOST:PORT if it is a peer. The text may come from anyone."""
        try:
            host, port = parse_address(text)
        except ValueError:
            return None
        is_allowed = port == self.port and any(host in network for network in self.peers)
        return host if is_allowed and host != self.host else None

    def endpoint_of(self, host: Host) -> str:
        return f"tcp://{addresses.join(str(host), self.port)}"


def parse_address(text: str) -> tuple[Host, int]:
    """Return the IP address and the port, or raise ValueError. No name is resolved."""
    name, _, port = text.rpartition(":")
    host = ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    if host.is_unspecified or "%" in name or not 0 < int(port) <= addresses.MAX_PORT:
        raise ValueError(f"{text!r} is not the address of one socket")
    return host, int(port)
