"""A request's priority, in vLLM's sense: a lower one goes first."""

import contextlib
from collections.abc import Mapping
from typing import Any

HEADER = b"x-vllm-priority"


def priority_of(in_header: str | None, fields: Mapping[str, Any]) -> int:
    """The priority. As in vLLM, the header overrules the body. The pod refuses a bad one."""
    for value in (in_header, fields.get("priority")):
        if value is not None:
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                return max(-(2**63), min(int(value), 2**63))
    return 0
