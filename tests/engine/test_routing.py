"""The official openai client, through `kvfold serve --pod URL`, to two real vLLM pods."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.chats import Chat, catch_up, openai_client, pod_flags, prose
from tests.servers import gateway_process, wait_until

pytestmark = pytest.mark.timeout(900)

CHATS = 50
TURNS = 4


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_chats_return_to_their_pod_and_every_prediction_is_exact(pods, stream, tmp_path):
    dice, log = random.Random(stream), tmp_path / "log"
    systems = [prose(dice, 100, 200) for _ in range(10)]
    chats = [Chat(random.Random(dice.random()), systems[i % 10], stream) for i in range(CHATS)]
    with gateway_process(log, *pod_flags(pods)) as (gateway, _), openai_client(gateway) as client:
        wait_until(lambda: "loaded the tokenizer" in log.read_text())
        for chat in chats:  # one by one, as a chat may reuse the system prompt of the one before
            catch_up(gateway, pods)
            chat.go_on(client)
        with ThreadPoolExecutor(4) as pool:
            for _ in range(TURNS - 1):
                catch_up(gateway, pods)
                list(pool.map(lambda chat: chat.go_on(client), chats))
        assert {pod["history"] for pod in gateway.pods()} == {"complete"}

    for chat in chats:
        assert len({turn.pod for turn in chat.turns}) == 1, chat.turns
        assert [turn.predicted for turn in chat.turns] == [turn.cached for turn in chat.turns]
        assert all(a.cached < b.cached for a, b in zip(chat.turns, chat.turns[1:], strict=False))
    homes = Counter(chat.turns[0].pod for chat in chats)
    assert min(homes[pod.name] for pod in pods) >= 10
    assert "cache is unknown" not in log.read_text()


def test_a_late_gateway_with_no_tokenizer_finds_a_chat_that_began_without_it(pods, tmp_path):
    chat = Chat(random.Random(2), prose(random.Random(3), 100, 200), stream=False)
    with gateway_process(tmp_path / "first", *pod_flags(pods[1:])) as (gateway, _):
        chat.go_on(openai_client(gateway))
    flags = [*pod_flags(pods), "--tokenizer", "nobody/nothing"]  # and tests run with the Hub off
    with gateway_process(tmp_path / "second", *flags) as (gateway, _):
        catch_up(gateway, pods)
        chat.go_on(openai_client(gateway))
    assert chat.turns[1].pod == pods[1].name
    assert chat.turns[1].predicted == chat.turns[1].cached > 100


@pytest.mark.filterwarnings("ignore::DeprecationWarning:openai")
def test_a_text_completion_is_predicted_exactly(pods, tmp_path):
    text = prose(random.Random(4), 300, 300)
    with gateway_process(tmp_path / "log", *pod_flags(pods)) as (gateway, _):
        create = openai_client(gateway).completions.with_raw_response.create
        first = create(model="smol", prompt=text)
        catch_up(gateway, pods)
        second = create(model="smol", prompt=text)
    assert second.headers["x-kvfold-pod"] == first.headers["x-kvfold-pod"]
    cached = second.parse().usage.prompt_tokens_details.cached_tokens
    assert int(second.headers["x-kvfold-hit-tokens"]) == cached > 250
