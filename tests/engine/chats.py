"""Chats through the official clients, and what was predicted and cached in each turn."""

import contextlib
import random
from dataclasses import dataclass, field

import anthropic
import openai
import pytest

from tests.engine.apis import APIS
from tests.servers import gateway_process, wait_until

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
    api: str = "chat"
    model: str = "smol"
    messages: list = field(default_factory=list)
    turns: list = field(default_factory=list)
    pod: str | None = None  # that began to answer the latest turn

    def go_on(self, client):
        """One more turn. If it fails, the chat stays as it was."""
        question = {"role": "user", "content": prose(self.dice, *self.words)}
        api, self.pod = APIS[self.api], None
        reply = api.ask(client, self.model, self.system, [*self.messages, question], self.stream)
        self.pod = reply.headers.get("x-kvfold-pod")
        parsed = reply.parse()
        text, cached = api.read_stream(list(parsed)) if self.stream else api.read(parsed)
        assert text
        self.messages += [question, {"role": "assistant", "content": text}]
        predicted = int(reply.headers["x-kvfold-hit-tokens"]) if self.pod else None
        self.turns.append(Turn(self.pod, predicted, cached))
        return self.turns[-1]


def prose(dice, least, most):
    return " ".join(dice.choices(WORDS, k=dice.randint(least, most)))


def pod_flags(pods):
    return [word for pod in pods for word in ("--pod", pod.url)]


@contextlib.contextmanager
def serving(pods, tmp_path_factory, key):
    """A gateway process with the pods' key, once it has their tokenizer."""
    log = tmp_path_factory.mktemp("gateway") / "log"
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KVFOLD_POD_API_KEY", key)
            patch.setenv("HF_HUB_OFFLINE", "1")
            gateway, _ = stack.enter_context(gateway_process(log, *pod_flags(pods)))
        wait_until(lambda: "loaded the tokenizer" in log.read_text(), 60)
        yield gateway


def catch_up(gateway, pods):
    for pod in pods:
        gateway.wait_for_seq(pod.name, pod.newest_seq(gateway.pod(pod.name)["last_seq"]))


def openai_client(server, key="unused", kind=openai.OpenAI):
    return kind(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def anthropic_client(server, key="unused"):
    """vLLM takes its key only as a bearer token, which is not how `api_key` would be sent."""
    return anthropic.Anthropic(base_url=server.url, auth_token=key, max_retries=0)
