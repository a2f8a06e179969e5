"""What Kubernetes says of a pod, and what that makes of it in the fleet."""

import logging
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec
from pydantic import ValidationError

from ...config import PodConfig, addresses
from ...config.loading import describe_errors
from ..fleet.fleet import Fleet
from ..fleet.pod import Pod

log = logging.getLogger(__name__)

SUCCESSOR_S = 1800.0  # a large model takes long to load
PREFIX = "kvfold/"  # of annotations
_OWN_PORTS = {"events-port": "events", "replay-port": "replay"}
_NODE_PORTS = {"tier-port": "tier", "tier-replay-port": "tier_replay"}
_PLAIN = {"role": "role", "model": "model", "dp-size": "dp_size"}
_KNOWN = {"port", "scheme", "groups", *_OWN_PORTS, *_NODE_PORTS, *_PLAIN}


class KubernetesStatus(msgspec.Struct):
    problem: str | None
    lists: int  # of all pods, so far
    refused: dict[str, str]  # why, by pod


class Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    annotations: dict[str, str] | None = None
    labels: dict[str, str] | None = None
    next_page: str = msgspec.field(default="", name="continue")  # of a list


class _Condition(msgspec.Struct):
    type: str
    status: str


class _Status(msgspec.Struct):
    phase: str = ""
    pod_ip: str = msgspec.field(default="", name="podIP")
    host_ip: str = msgspec.field(default="", name="hostIP")
    conditions: list[_Condition] | None = None


class Described(msgspec.Struct):
    metadata: Metadata
    status: _Status = msgspec.field(default_factory=_Status)

    def is_over(self) -> bool:
        has_ended = self.status.phase in ("Succeeded", "Failed")
        return has_ended or not self.status.pod_ip or bool(self.metadata.deletion_timestamp)

    def is_ready(self) -> bool:
        return _Condition("Ready", "True") in (self.status.conditions or ())


def config_of(described: Described, default_port: int) -> PodConfig:
    """Raises `ValueError` if its annotations make no sense."""
    metadata, status = described.metadata, described.status
    annotations = (metadata.annotations or {}).items()
    said = {key.removeprefix(PREFIX): v for key, v in annotations if key.startswith(PREFIX)}
    if unknown := sorted(said.keys() - _KNOWN):
        raise ValueError(f"{PREFIX}{unknown[0]} is none of {', '.join(sorted(_KNOWN))}")
    host, node = (partial(addresses.join, ip) for ip in (status.pod_ip, status.host_ip))
    role = (metadata.labels or {}).get("llm-d.ai/role")
    fields: dict[str, Any] = {
        "name": metadata.name,
        "url": f"{said.get('scheme', 'http')}://{host(said.get('port', default_port))}",
        "role": role if role in ("prefill", "decode") else None,
        "groups": msgspec.yaml.decode(said["groups"]) if "groups" in said else None,
        **{key: said[name] for name, key in _PLAIN.items() if name in said},
        **{key: host(said[name]) for name, key in _OWN_PORTS.items() if name in said},
        **{key: node(said[name]) for name, key in _NODE_PORTS.items() if name in said},
    }
    try:
        return PodConfig.model_validate(fields)
    except ValidationError as error:
        raise ValueError(describe_errors(error.errors())) from None


class Members:
    """The fleet's pods that came from Kubernetes. All others are left alone."""

    def __init__(self, fleet: Fleet, default_port: int) -> None:
        self._fleet, self._default_port = fleet, default_port
        self._own: dict[str, tuple[str, Pod]] = {}  # with each one's uid
        self.refused: dict[str, str] = {}  # why, by name

    def replace_all(self, listed: Iterable[Described]) -> None:
        by_name = {each.metadata.name: each for each in listed}
        for name in (self._own.keys() | self.refused.keys()) - by_name.keys():
            self.remove(name)
        for described in by_name.values():
            self.update(described)

    def update(self, described: Described) -> None:
        """Add, change or remove the pod. An unready one keeps its index, as it often returns."""
        name, uid = described.metadata.name, described.metadata.uid
        if described.is_over():
            return self.remove(name)
        try:
            config = config_of(described, self._default_port)
        except (ValueError, msgspec.DecodeError) as error:
            self._drop(name)
            return self._refuse(name, f"its annotations cannot be used: {error}")
        pod = self._member(name)
        if pod and (self._own[name][0], pod.config) != (uid, config):
            self.remove(name)
            pod = None
        if pod is None and name in self._fleet.pods:
            return self._refuse(name, "a pod that was configured or posted has that name")
        self.refused.pop(name, None)
        if pod:
            pod.mark_unready(
                None if described.is_ready() else "Kubernetes says that it is not ready"
            )
        elif described.is_ready():
            pod = self._fleet.add(config)
            pod.node, self._own[name] = described.status.host_ip or None, (uid, pod)
        return None

    def remove(self, name: str) -> None:
        self._drop(name)
        self.refused.pop(name, None)

    def _drop(self, name: str) -> None:
        if pod := self._member(name):
            self._fleet.awaited |= dict.fromkeys(pod.cards, time.monotonic() + SUCCESSOR_S)
            log.info("pod %s: removed", name)
            self._fleet.remove(name)
        self._own.pop(name, None)

    def _member(self, name: str) -> Pod | None:
        """The pod of that name, if Kubernetes added it and nobody has deleted it over REST."""
        pod = self._fleet.pods.get(name)
        return pod if name in self._own and self._own[name][1] is pod else None

    def _refuse(self, name: str, cause: str) -> None:
        if self.refused.get(name) != cause:
            log.warning("pod %s: %s", name, cause)
        self.refused[name] = cause
