"""Requests in each API, whole and streamed, and how much of its reply each one's client got."""

import json
from dataclasses import dataclass, field

import httpx

PATHS = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
}
SHAPES = [(api, stream) for api in PATHS for stream in (False, True)]


def body_of(api, prompt, tokens=1, stream=False):
    messages = [{"role": "user", "content": prompt}]
    fields = {
        "completions": {"prompt": prompt, "max_tokens": tokens},
        "chat": {"messages": messages, "max_tokens": tokens},
        "messages": {"messages": messages, "max_tokens": tokens},
        "responses": {"input": prompt, "max_output_tokens": tokens},
    }
    return {"model": "smol", "stream": stream, **fields[api]}


@dataclass
class Outcome:
    """The stand-in worker says one word for each token."""

    api: str
    stream: bool
    wanted: int  # tokens
    status: int | None = None
    pod: str | None = None
    error: Exception | None = None
    body: bytearray = field(default_factory=bytearray)

    @property
    def tokens(self):
        if self.status != 200 or (self.error and not self.stream):
            return 0
        if not self.stream:
            return len(_text_of_whole(json.loads(self.body)).split())
        lines = self.body.split(b"\n")[:-1]
        events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
        return len("".join(map(_text_of_event, events)).split())

    @property
    def is_whole(self):
        return self.error is None and self.tokens == self.wanted

    @property
    def had_begun(self):
        return self.stream and self.tokens > 0

    def __str__(self):
        return (
            f"{self.api}, {'streamed' if self.stream else 'whole'}: {self.status} from {self.pod}, "
            f"{self.tokens} of {self.wanted} tokens, {self.error!r}, {bytes(self.body[-200:])}"
        )


async def ask(client, api, stream, prompt, tokens):
    outcome = Outcome(api, stream, tokens)
    try:
        async with client.stream(
            "POST", PATHS[api], json=body_of(api, prompt, tokens, stream)
        ) as reply:
            outcome.status, outcome.pod = reply.status_code, reply.headers.get("x-kvfold-pod")
            async for chunk in reply.aiter_bytes():
                outcome.body += chunk
    except httpx.TransportError as error:
        outcome.error = error
    return outcome


def _text_of_whole(reply):
    if "choices" in reply:
        (choice,) = reply["choices"]
        return choice.get("text") or choice.get("message", {}).get("content") or ""
    items = reply.get("output", [reply])
    return "".join(part["text"] for item in items for part in item["content"])


def _text_of_event(event):
    if event.get("type", "").startswith("response."):
        return event["delta"] if event["type"] == "response.output_text.delta" else ""
    part = (event.get("choices") or [event])[0]
    delta = part.get("delta", part)
    return delta.get("text") or delta.get("content") or ""
