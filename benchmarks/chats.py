"""Chats for the mock pods, with the replies that an engine would give."""

import json
import random
from pydoc_data.topics import topics

from kvfold.router.rendering.prompt import render
from kvfold.router.rendering.tokenizer import Tokenizer
from tests.wire import BLOCK, batch, stored

from .mocks import MODEL, Chat

SYSTEM_PROMPTS = 16
PROSE = " ".join(" ".join(topics.values()).split())  # Python's own reference, some 400 KB


class Chats:
    """Three quarters of each is one of a few system prompts. The rest is never sent twice."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.made: list[Chat] = []
        self._tokenizer = tokenizer
        self._random = random.Random(1)
        self._systems: dict[int, list[str]] = {}

    def events(self, size: int) -> list[bytes]:
        """Those of a pod that has served the system prompts of that size."""
        batches = []
        for system in self._systems_of(size):
            ids = self._ids(system, "Request")[: self._cached(system)]
            hashes = [self._random.getrandbits(64) for _ in range(len(ids) // BLOCK)]
            batches.append(batch(stored(hashes, ids)))
        return batches

    def make(self, size: int, count: int, chunks: int = 0) -> list[Chat]:
        cached = {system: self._cached(system) for system in self._systems_of(size)}
        for _ in range(count):
            system = self._random.choice(self._systems_of(size))
            user = f"Request {len(self.made)}. {self._prose(size // 4)}"
            usage = {
                "prompt_tokens": (length := len(self._ids(system, user))),
                "total_tokens": length + 1,
                "completion_tokens": 1,
                "prompt_tokens_details": {"cached_tokens": cached[system]},
            }
            body = _body(system, user) | {"stream": bool(chunks)}
            self.made.append(Chat(_json(body), _reply(usage, chunks), cached[system]))
        return self.made[-count:]

    def _systems_of(self, size: int) -> list[str]:
        if size not in self._systems:
            texts = (self._prose(size * 3 // 4) for _ in range(SYSTEM_PROMPTS))
            self._systems[size] = [f"{size} {number} {text}" for number, text in enumerate(texts)]
        return self._systems[size]

    def _prose(self, length: int) -> str:
        start = self._random.randrange(len(PROSE) - length)
        return PROSE[start : start + length]

    def _cached(self, system: str) -> int:
        one, other = self._ids(system, "a"), self._ids(system, "b")
        shared = next(at for at, (a, b) in enumerate(zip(one, other, strict=True)) if a != b)
        return shared // BLOCK * BLOCK

    def _ids(self, system: str, user: str) -> list[int]:
        return list(render(_body(system, user), "chat", self._tokenizer)[0])


def _body(system: str, user: str) -> dict[str, object]:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"model": MODEL, "messages": messages}


def _reply(usage: object, chunks: int) -> list[bytes]:
    reply = {"id": "chatcmpl-" + "0" * 32, "created": 1, "model": MODEL}
    choice = {"index": 0, "logprobs": None, "finish_reason": None}
    if not chunks:
        choices = [choice | {"message": {"role": "assistant", "content": "Yes"}}]
        return [_json(reply | {"object": "chat.completion", "choices": choices, "usage": usage})]
    reply["object"] = "chat.completion.chunk"
    word = _json(reply | {"choices": [choice | {"delta": {"content": " word"}}]})
    events = [*[word] * (chunks - 2), _json(reply | {"choices": [], "usage": usage}), b"[DONE]"]
    return [b"data: %b\n\n" % event for event in events]


def _json(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()
