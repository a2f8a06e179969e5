"""The flags with which `vllm serve` publishes its events and uses a tier."""

import json
import re

ANY_PORT = "tcp://*:0"  # vLLM takes a free port on the node's address, and reports it
# In JSON without white space, these can occur only within a string.
_SHELL_EXPANDS = re.compile(r"[ *?\[\]]")


def pod_flags(
    events: str, replay: str, tier: str | None, key_file: str | None, namespace: str | None
) -> list[str]:
    """Return words that a shell neither splits nor takes for patterns."""
    publisher = {"enable_kv_cache_events": True, "endpoint": events, "replay_endpoint": replay}
    flags = ["--enable-prompt-tokens-details", "--kv-events-config", _word(publisher)]
    if tier is None:
        return flags
    options = {"key_file": key_file} if key_file else {"events": "auto"}
    if namespace is not None:
        options["namespace"] = namespace
    connector = {
        "kv_connector": "KvfoldConnector",
        "kv_connector_module_path": "kvfold.tier.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"tier": tier, **options},
    }
    return [*flags, "--kv-transfer-config", _word(connector)]


def _word(settings: object) -> str:
    text = json.dumps(settings, separators=(",", ":"))
    return _SHELL_EXPANDS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
