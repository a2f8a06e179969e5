"""Finds the fields that a client may not set, and removes them from a request's JSON text."""

import json
import re
from collections.abc import Mapping
from typing import Any

BLOCKED_FIELDS = frozenset(
    {
        # These name hosts for the engine to connect to, and can replace the prompt.
        "kv_transfer_params",
        "ec_transfer_params",
        "bootstrap_host",  # SGLang's, as are the rest of these
        "bootstrap_port",
        "bootstrap_room",
        "bootstrap_pair_key",
        "disagg_prefill_dp_rank",
        "encoder_urls",
        "encoder_handoff",
        "http_worker_ipc",
        "kv_hints",
        # These would take the request to another rank than the one that was scored.
        "data_parallel_rank",
        "routed_dp_rank",
        # This makes the engine announce blocks again, which makes the index count them twice.
        "kv_cache_report_mode",
    }
)
EXTRAS = "vllm_xargs"
# vLLM reads the same names from these objects, and /inference/v1/generate from the inner one.
_Nested = Mapping[str, "_Nested"]
NESTED: _Nested = {EXTRAS: {}, "sampling_params": {"extra_args": {}}}
WATCHED_FIELDS = BLOCKED_FIELDS.union(NESTED)  # a body with none of these has no blocked field

_SPACE = re.compile(r"[ \t\n\r]*")
_BETWEEN = re.compile(r"[ \t\n\r,:]*")


def has_blocked(fields: Mapping[str, Any], nested: _Nested = NESTED) -> bool:
    for name, within in nested.items():
        if isinstance(inner := fields.get(name), dict) and has_blocked(inner, within):
            return True
    return not BLOCKED_FIELDS.isdisjoint(fields)


def remove_blocked(text: str, parser: json.JSONDecoder, nested: _Nested = NESTED) -> str:
    """Return the valid JSON object `text` without blocked fields, and otherwise unchanged."""
    first = end = at = _skip(_SPACE, text, text.index("{") + 1)
    kept: list[str] = []  # each member, then the separator after it
    while text[at] != "}":
        name, after_name = parser.raw_decode(text, at)
        start = _skip(_BETWEEN, text, after_name)
        end = parser.raw_decode(text, start)[1]
        value, following = text[start:end], _skip(_BETWEEN, text, end)
        if name in nested and value.startswith("{"):
            value = remove_blocked(value, parser, nested[name])
        if name not in BLOCKED_FIELDS:
            kept += text[at:start] + value, text[end:following]
        at = following
    return "".join([text[:first], *kept[:-1], text[end:]])


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
