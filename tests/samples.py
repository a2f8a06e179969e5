"""The recorded data in tests/data."""

import base64
import json
from pathlib import Path

DATA = Path(__file__).parent / "data"
LOGS = sorted([*DATA.glob("corpus/*.gz"), *DATA.glob("captures/*.gz")])


def _restore_bytes(value):
    return bytes.fromhex(value["hex"]) if list(value) == ["hex"] else value


WIRE_SAMPLES = [
    json.loads(line, object_hook=_restore_bytes)
    for line in (DATA / "wire-samples.jsonl").read_text().splitlines()
]
for sample in WIRE_SAMPLES:
    sample["payload"] = base64.b64decode(sample["payload"])
