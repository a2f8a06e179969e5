"""Checks whether the connector can serve this release of vLLM. It must import under any."""

import dataclasses
import inspect
import logging
import pkgutil
import re
from collections.abc import Iterator

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base

log = logging.getLogger(__name__)

OLDEST, NEWEST_TESTED = (0, 32), (0, 36)
# What the hooks use while the engine serves. What they use at start-up shows itself then.
RELIED_ON = {
    "vllm.v1.core.block_pool:BlockPool": ("touch", "free_blocks"),
    "vllm.v1.core.kv_cache_manager:KVCacheBlocks": ("get_block_ids",),
    "vllm.v1.core.kv_cache_utils": (
        "generate_block_hash_extra_keys",
        "get_block_hash",
        "to_event_extra_keys",
    ),
    "vllm.v1.core.sched.output:KVConnectorBlockState": ("boundary_state_offloads", "get_block_ids"),
    "vllm.v1.core.sched.output:SchedulerOutput": (
        "kv_connector_block_state",
        "num_scheduled_tokens",
    ),
    "vllm.v1.outputs:KVConnectorOutput": ("failed_recving", "kv_connector_worker_meta"),
    f"{base.__name__}:KVConnectorTransferResults": ("failed_recving", "finished_recving"),
}


def running() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))


def is_newer() -> bool:
    return running() > NEWEST_TESTED


def differences(connector: type) -> Iterator[str]:
    yield from (f"the hook {name} is new" for name in sorted(_abstract_in(connector)))
    for name in vars(connector):
        if name.startswith("_") and name != "__init__":
            continue
        if not hasattr(super(connector, connector), name):
            yield f"the hook {name} is gone"
        elif callable(ours := getattr(connector, name)):
            theirs = _parameters(getattr(super(connector, connector), name))
            if _parameters(ours) != theirs:
                yield f"the hook {name} now takes {', '.join(theirs)}"
    for path, names in RELIED_ON.items():
        owner = pkgutil.resolve_name(path)
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        present = {*dir(owner), *(field.name for field in fields)}
        yield from (f"{path} has no {name}" for name in names if name not in present)


def _parameters(function: object) -> list[str]:
    return list(inspect.signature(function).parameters)  # type: ignore[arg-type]


def _abstract_in(kind: type) -> frozenset[str]:
    return getattr(kind, "__abstractmethods__", frozenset())


def idle_connector(reason: str) -> type:
    """Return a connector class that does nothing, with vLLM's defaults for its hooks."""
    bases = tuple(filter(None, [base.KVConnectorBase_V1, getattr(base, "SupportsHMA", None)]))

    def start(self: object, *args: object, **kwargs: object) -> None:
        base.KVConnectorBase_V1.__init__(self, *args, **kwargs)
        logging.getLogger("kvfold").parent = logging.getLogger("vllm")
        message = "running without the tier, as vLLM %s differs from the tested releases: %s"
        log.warning(message, vllm.__version__, reason)

    returns = dict.fromkeys(name for each in bases for name in _abstract_in(each)) | {
        "get_num_new_matched_tokens": (0, False),
        "request_finished_all_groups": (False, None),
    }
    hooks = {name: lambda *_, _value=value, **__: _value for name, value in returns.items()}
    hooks["build_connector_meta"] = lambda *_, **__: base.KVConnectorMetadata()
    return type(
        "KvfoldConnector", bases, {**hooks, "__init__": start, "requires_kv_delivery": False}
    )
