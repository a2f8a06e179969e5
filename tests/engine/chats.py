"""Chats through the official openai client, and what was predicted and cached in each turn."""

import random
from dataclasses import dataclass, field

import openai

WORDS = ["harbour", "lantern", "orchard", "violet", "copper", "meadow", "winter", "signal", "anvil"]


@dataclass
class Turn:
    pod: str | None  # None, like the prediction, if it went straight to a pod
    predicted: int | None
    cached: int


@dataclass
class Chat:
    dice: random.Random
    system: str
    stream: bool
    words: tuple = (40, 120)  # in a user's turn: at least, and at most
    messages: list = field(default_factory=list)
    turns: list = field(default_factory=list)
    pod: str | None = None  # that began to answer the latest turn

    def go_on(self, client):
        """One more turn. If it fails, the chat stays as it was."""
        question = {"role": "user", "content": prose(self.dice, *self.words)}
        options = {"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}
        self.pod = None
        reply = client.chat.completions.with_raw_response.create(
            model="smol",
            messages=[{"role": "system", "content": self.system}, *self.messages, question],
            **options,
        )
        self.pod = reply.headers.get("x-kvfold-pod")
        if self.stream:
            chunks = list(reply.parse())
            text = "".join(choice.delta.content or "" for c in chunks for choice in c.choices)
            usage = chunks[-1].usage
        else:
            text, usage = reply.parse().choices[0].message.content, reply.parse().usage
        assert text
        self.messages += [question, {"role": "assistant", "content": text}]
        predicted = int(reply.headers["x-kvfold-hit-tokens"]) if self.pod else None
        cached = usage.prompt_tokens_details.cached_tokens
        self.turns.append(Turn(self.pod, predicted, cached))
        return self.turns[-1]


def prose(dice, least, most):
    return " ".join(dice.choices(WORDS, k=dice.randint(least, most)))


def pod_flags(pods):
    return [word for pod in pods for word in ("--pod", pod.url)]


def catch_up(gateway, pods):
    for pod in pods:
        gateway.wait_for_seq(pod.name, pod.newest_seq(gateway.pod(pod.name)["last_seq"]))


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
