"""Requests with the ids that vLLM 0.35 gave them, and the tokenizer that it used."""

import json
import lzma
from pathlib import Path

from tests.router.rendering.tiny_model import write_model

DATA = Path(__file__).parent / "data" / "render"
APIS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
}
CONTEXT = 1024  # the `max_model_len` of the pods that made apis.jsonl


def captures(file, template):
    lines = (DATA / file).read_bytes().splitlines()
    return [case for case in map(json.loads, lines) if case["template"] == template]


def write_smollm2(folder):
    return write_model(folder, json.loads(lzma.decompress((DATA / "smollm2.json.xz").read_bytes())))


def rendering(gateway):
    return gateway.get("/kv/v1/status").json()["rendering"]


def explained(gateway, body, api="chat"):
    reply = gateway.post(f"/kv/v1/score?explain=true&api={api}", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()
