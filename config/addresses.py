"""Parses pod URLs and ZMQ endpoints, as people type them and as engines report them."""

import ipaddress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

MAX_PORT = 65535
MAX_SOCKET_PATH = 107
DEFAULT_TIER = "ipc:///run/kvfold/tier"
WILDCARDS = ("*", "0.0.0.0", "::")
# In a pod's /metrics. vLLM manages only the metrics whose names have its prefix.
TIER_PORT_METRIC = "vllm:kvfold_tier_port"


class Endpoints(NamedTuple):
    """The ZMQ addresses of one publisher."""

    events: str
    replay: str | None = None


def pod_url(text: str) -> str:
    """Return the pod's base URL: with a scheme, and without a trailing slash or /v1."""
    parts = _split(text, default_scheme="http")
    if (
        parts.scheme not in ("http", "https")
        or parts.query
        or parts.fragment
        or "/v1/" in parts.path.rstrip("/")
    ):
        raise ValueError(f"{text!r} is not a pod's URL; write it as http://HOST:PORT")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def zmq_endpoint(text: str) -> str:
    """Return the endpoint with its transport spelled out."""
    if text.startswith("ipc://"):
        if not (text.isprintable() and 0 < len(text.encode()) - len("ipc://") <= MAX_SOCKET_PATH):
            raise ValueError(f"{text!r} needs a socket's path, of up to {MAX_SOCKET_PATH} bytes")
        return text
    if text.startswith("/"):
        raise ValueError(f"{text!r} is a path; write it as ipc://PATH")
    parts = _split(text, default_scheme="tcp")
    if parts.scheme != "tcp" or not parts.port or parts.path.strip("/"):
        raise ValueError(f"{text!r} is not a ZMQ endpoint; write tcp://HOST:PORT or ipc://PATH")
    return f"tcp://{parts.netloc}"


def bindable(text: str) -> str:
    """Return the endpoint as `zmq_endpoint` does, but allow port 0, which picks a free one."""
    if text.endswith(":0"):
        return zmq_endpoint(f"{text[:-1]}1")[:-1] + "0"
    return zmq_endpoint(text)


def join(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def names_no_host(endpoint: str) -> bool:
    """Return whether the host is a wildcard, which one can bind but not connect to."""
    return urlsplit(endpoint).hostname in WILDCARDS


@lru_cache
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def on_host_of(url: str, endpoint: str) -> str:
    """Return the address at which to reach an endpoint that the pod at `url` has bound."""
    parts = urlsplit(endpoint)
    if parts.scheme != "tcp":
        return endpoint
    host = (parts.hostname or "").removeprefix("::ffff:")
    if names_no_host(endpoint):
        host = urlsplit(url).hostname or ""
    return f"tcp://{join(host, parts.port)}"


def for_rank(endpoint: str, dp_rank: int) -> str:
    """Return that rank's endpoint. vLLM adds a publisher's data-parallel rank to its port."""
    if dp_rank == 0:
        return endpoint
    base, _, port = endpoint.rpartition(":")
    if not endpoint.startswith("tcp://") or int(port) + dp_rank > MAX_PORT:
        raise ValueError(f"{endpoint!r} has no TCP port for data-parallel rank {dp_rank}")
    return f"{base}:{int(port) + dp_rank}"


def _split(text: str, default_scheme: str) -> SplitResult:
    text = text.strip()
    if "@" in text:  # not quoted, as it may hold a password
        raise ValueError("an address cannot have a user name or password")
    if "," in text:
        raise ValueError(f"{text!r} has a comma; give each address on its own")
    try:
        parts = urlsplit(text if "://" in text else f"{default_scheme}://{text}")
        usable = parts.hostname and not parts.hostname.isdigit() and parts.port != 0
    except ValueError as error:
        raise ValueError(f"{text!r} is not an address: {error}") from None
    if not usable or " " in text or not (text.isascii() and text.isprintable()):
        raise ValueError(f"{text!r} is not an address; write it as {default_scheme}://HOST:PORT")
    return parts
