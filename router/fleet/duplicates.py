"""Finding one server under two names, which would count as two pods. No I/O."""

import re

from .pod import PodStatus

_LOOPBACK = re.compile(r"//(localhost|\[::1\])(?=[:/]|$)")


def name_duplicates(entries: list[PodStatus]) -> None:
    """Say so in the `problem` of each entry that shares an address with another pod."""
    found: dict[int, str] = {}  # by place
    for key in ("url", "events"):
        first_at: dict[str, int] = {}
        for place, entry in enumerate(entries):
            address = _LOOPBACK.sub("//127.0.0.1", (getattr(entry, key) or "").lower().rstrip("/"))
            first = first_at.setdefault(address, place)
            if "://" in address and entries[first].name != entry.name:
                for one, other in ((first, entry), (place, entries[first])):
                    said = f"pod {other.name} has the same `{key}`, so it counts twice"
                    found.setdefault(one, said)
    for place, said in found.items():
        entries[place].problem = "; ".join(filter(None, [said, entries[place].problem]))
