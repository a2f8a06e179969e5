"""The recorded data in tests/data."""

import base64
import gzip
import json
from collections import namedtuple
from pathlib import Path

DATA = Path(__file__).parent / "data"
LOGS = sorted([*DATA.glob("corpus/*.gz"), *DATA.glob("captures/*.gz")])
HYBRID = DATA / "captures/route-a-hybrid.jsonl.gz"
Query = namedtuple("Query", "id t pod tokens hit")


def queries_in(capture):
    """As its lines give them, with none of kvfold's code."""
    lines = map(json.loads, gzip.decompress(capture.read_bytes()).splitlines())
    return [
        Query(line["id"], line["t"], pod, len(line["tokens"]), observed["hit_tokens"])
        for line in lines
        if line["kind"] == "query"
        for pod, observed in line["observed"].items()
    ]


def _restore_bytes(value):
    return bytes.fromhex(value["hex"]) if list(value) == ["hex"] else value


WIRE_SAMPLES = [
    json.loads(line, object_hook=_restore_bytes)
    for line in (DATA / "wire-samples.jsonl").read_text().splitlines()
]
for sample in WIRE_SAMPLES:
    sample["payload"] = base64.b64decode(sample["payload"])
