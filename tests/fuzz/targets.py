"""For each parser, a function that takes any bytes and asserts, and inputs to start from."""

from tests.fuzz import disk, events, files, http, pulls, tier
from tests.samples import DATA

TARGETS = {
    "payload": (events.payload, events.payload_seeds),
    "writer": (events.writer, events.writer_seeds),
    "ids": (http.ids, http.ids_seeds),
    "json": (http.json_object, http.json_seeds),
    "head": (http.head, http.head_seeds),
    "usage": (http.usage, http.usage_seeds),
    "request": (http.request, http.request_seeds),
    "reply": (http.reply, http.reply_seeds),
    "log": (files.log, files.log_seeds),
    "snapshot": (files.saved, files.snapshot_seeds),
    "tier": (tier.conversation, tier.conversation_seeds),
    "disk": (disk.folder, disk.folder_seeds),
    "peer": (pulls.requests, pulls.requests_seeds),
    "pull": (pulls.replies, pulls.replies_seeds),
}


def inputs(name):
    """Its seeds, and all that fuzzing has found."""
    findings = sorted(DATA.glob(f"findings/{name}-*"))
    return [*TARGETS[name][1](), *(file.read_bytes() for file in findings)]
