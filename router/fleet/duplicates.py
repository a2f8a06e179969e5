"""Finding one server under two names, which would count as two pods. No I/O."""

import re
from typing import Any

_LOOPBACK = re.compile(r"//(localhost|\[::1\])(?=[:/]|$)")


def name_duplicates(entries: list[dict[str, Any]]) -> None:
    """Says so in the `problem` of those entries of GET /kv/v1/pods."""
    for key in ("url", "events"):
        first_at: dict[str, dict[str, Any]] = {}
        for entry in entries:
            address = _LOOPBACK.sub("//127.0.0.1", (entry[key] or "").lower().rstrip("/"))
            first = first_at.setdefault(address, entry)
            if "://" in address and first["name"] != entry["name"]:
                for one, other in ((first, entry), (entry, first)):
                    said = f"pod {other['name']} has the same `{key}`, so it counts twice"
                    if "counts twice" not in (one["problem"] or ""):
                        one["problem"] = "; ".join(filter(None, [said, one["problem"]]))
