"""Keeps the `uuid`s of media apart. vLLM caches an image under its `uuid` alone, with no salt."""

from collections.abc import Callable, Mapping
from typing import Any

# The fields that lead to content parts, on any route. Tools' schemas and arguments are elsewhere.
_HOLDERS = frozenset(
    {
        *("messages", "input", "inputs", "content", "content_parts", "output"),
        *("query", "queries", "documents", "items", "data_1", "data_2", "text_1", "text_2"),
    }
)


def rename_media(fields: Mapping[str, Any], rename: Callable[[object], str]) -> set[str]:
    """Replace each `uuid`, in place. Return the names of the top-level fields that changed."""
    changed = set()
    for name in _HOLDERS.intersection(fields):
        waiting = [fields[name]]
        if name == "documents" and isinstance(documents := waiting[0], list):
            # A chat's documents are text for its template, any `uuid` of their own included.
            waiting = [each.get("content") for each in documents if isinstance(each, dict)]
        while waiting:
            value = waiting.pop()
            if isinstance(value, list):
                waiting += value
            elif isinstance(value, dict):
                if value.get("uuid") is not None:
                    value["uuid"] = rename(("uuid", value["uuid"]))
                    changed.add(name)
                # A tool call's `input` is the client's own data.
                waiting += [value[key] for key in ("content", "output") if key in value]
    return changed
