"""Real vLLM pods and gateways that are killed, restarted and started late.

A pod takes long to start, so one of each layout serves the whole file. The test that restarts
them gives them the short replay buffer that the tests after it need. Any test can run alone.
"""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from kvfold.indexer.core import snapshot
from kvfold.indexer.storage.snapshot_store import FILE_NAME
from tests.engine.chats import Chat, catch_up, openai_client, pod_flags, prose
from tests.engine.pods import running_pods, wait_until_up
from tests.servers import gateway_process, wait_until

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:deprecated$")]

LAYOUTS = ["full", "swa", "mamba"]
LONG_BUFFER, SHORT_BUFFER = 150, 10  # batches
MAX_BATCHES_A_TURN = 5  # one for the prompt, and one for each block that the reply fills or frees
THINKING_S = 0.5  # between a user's turns, which leaves the processor to whatever is starting
BROKEN = (openai.APIConnectionError, httpx.TransportError)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with running_pods(LAYOUTS, tmp_path_factory.mktemp("pods"), buffer_steps=LONG_BUFFER) as pods:
        yield pods


@pytest.fixture(params=LAYOUTS)
def pod(request, fleet):
    return fleet[LAYOUTS.index(request.param)]


@pytest.fixture
def dice(request):
    """Each test has its own prompts, since the pods keep those of the others."""
    return random.Random(request.node.name)


@pytest.fixture
def serve(stack, tmp_path):
    """Starts a gateway, and gives its client and its process once it has replayed what it can."""
    logs = (tmp_path / f"gateway-{number}.log" for number in itertools.count())

    def start(pods, *flags):
        log = next(logs)
        gateway, process = stack.enter_context(gateway_process(log, *pod_flags(pods), *flags))
        wait_until(lambda: "loaded the tokenizer" in log.read_text(), 60)
        wait_until(lambda: "recovering" not in column(gateway, "history"))
        return gateway, process

    return start


def column(gateway, key):
    return [entry[key] for entry in gateway.pods()]


def with_buffer(buffer_steps, *pods):
    others = [pod for pod in pods if pod.buffer_steps != buffer_steps]
    for pod in others:
        pod.kill()
        pod.start(buffer_steps)
    wait_until_up(*others)


def new_chats(dice, count):
    """Each has its own system prompt, and every other one streams."""
    return [
        Chat(random.Random(dice.random()), prose(dice, 100, 200), stream=bool(number % 2))
        for number in range(count)
    ]


def begun_on(pod, chats):
    with openai_client(pod) as client:
        for chat in chats:
            chat.go_on(client)
    return chats


def overrun_buffer(pod, dice):
    """Afterwards, no batch that the pod has published so far can be replayed."""
    before = pod.newest_seq()
    with openai_client(pod) as client:
        for _ in range(pod.buffer_steps + 2):
            tokens = dice.choices(range(100, 1000), k=17)  # a new block, and so a batch
            client.completions.create(model="smol", prompt=tokens, max_tokens=1)
    assert pod.newest_seq() >= before + pod.buffer_steps


def exact_turns(gateway, pods, chats):
    """A turn of each chat, one by one, so that none evicts what another was promised."""
    turns = []
    with openai_client(gateway) as client:
        for chat in chats:
            catch_up(gateway, pods)
            turns.append(chat.go_on(client))
    assert [turn.predicted for turn in turns] == [turn.cached for turn in turns]
    return turns


def hit_on(pod, gateway, chat):
    messages = [{"role": "system", "content": chat.system}, *chat.messages]
    reply = gateway.post("/kv/v1/score", json={"model": "smol", "messages": messages}).json()
    assert "unscored" not in reply
    return sum(entry["hit_tokens"] for entry in reply["pods"] if entry["pod"] == pod.name)


def saved_seqs(state):
    path = state / FILE_NAME
    saved = snapshot.decode(path.read_bytes()).pods if path.exists() else []
    return {pod.name: pod.last_seq for pod in saved}


@contextlib.contextmanager
def traffic(users, take_turn, most_turns):
    """Calls `take_turn(user, number)` over and over, in a thread for each user.

    It gives a function that waits until every user has had a few turns more, or all of them.
    """
    leaving, counts = threading.Event(), [0] * len(users)

    def run(index):
        while counts[index] < most_turns and not leaving.wait(THINKING_S):
            take_turn(users[index], counts[index])
            counts[index] += 1

    def wait_for_turns(more=3):
        goals = [count + more for count in counts]
        wait_until(lambda: all(r.done() or counts[i] >= goals[i] for i, r in enumerate(runs)), 120)

    with ThreadPoolExecutor(len(users)) as pool:
        runs = [pool.submit(run, index) for index in range(len(users))]
        try:
            yield wait_for_turns
        finally:
            leaving.set()
    for each in runs:
        each.result()


def test_a_killed_gateway_resumes_from_its_last_snapshot(fleet, serve, dice, tmp_path, monkeypatch):
    with_buffer(LONG_BUFFER, *fleet)
    monkeypatch.setenv("KVFOLD_SNAPSHOT_INTERVAL_S", "0.5")
    state = tmp_path / "state"
    gateway, process = serve(fleet, "--state-dir", state)
    idle = [chat for pod in fleet for chat in begun_on(pod, new_chats(dice, 4))]
    for pod in fleet:
        overrun_buffer(pod, dice)
    wait_until(lambda: saved_seqs(state) == {pod.name: pod.newest_seq() for pod in fleet}, 60)

    busy = {pod: begun_on(pod, new_chats(dice, 4)) for pod in fleet}
    through, direct = openai_client(gateway), {pod: openai_client(pod) for pod in fleet}

    def take_turn(pod, number):
        try:
            busy[pod][number % 4].go_on(through)
        except BROKEN:
            busy[pod][number % 4].go_on(direct[pod])

    # However long the gateway is away, the buffer reaches back to the snapshot that was seen.
    most_turns = LONG_BUFFER // MAX_BATCHES_A_TURN - len(busy[fleet[0]]) - 2
    with traffic(fleet, take_turn, most_turns) as wait_for_turns:
        wait_for_turns()
        process.kill()
        process.wait()
        wait_for_turns()
        assert all(pod.newest_seq() > saved_seqs(state)[pod.name] for pod in fleet)
        resumed, _ = serve(fleet, "--state-dir", state)
        wait_for_turns()

    forgetful, _ = serve(fleet)
    assert set(column(forgetful, "history")) == {"partial"}
    assert not any(hit_on(pod, forgetful, chat) for pod in fleet for chat in idle)

    turns = exact_turns(resumed, fleet, [*idle, *itertools.chain(*busy.values())])
    assert min(turn.cached for turn in turns) > 100
    assert {turn.pod for turn in turns} == {pod.name for pod in fleet}
    exact_turns(resumed, fleet, new_chats(dice, 6) * 2)
    assert set(column(resumed, "history")) == {"complete"}
    assert set(column(resumed, "gaps")) == set(column(resumed, "restarts")) == {0}


def test_a_stopped_gateway_saves_as_it_ends(fleet, serve, dice, tmp_path, monkeypatch):
    with_buffer(LONG_BUFFER, *fleet)
    monkeypatch.setenv("KVFOLD_SNAPSHOT_INTERVAL_S", "3600")
    state = tmp_path / "state"
    gateway, process = serve(fleet, "--state-dir", state)
    chats = [chat for pod in fleet for chat in begun_on(pod, new_chats(dice, 4))]
    for pod in fleet:
        overrun_buffer(pod, dice)
    catch_up(gateway, fleet)
    assert not saved_seqs(state)
    history = column(gateway, "history")  # partial, unless the pods were new
    process.terminate()
    assert process.wait(60) == 0

    chats += [chat for pod in fleet for chat in begun_on(pod, new_chats(dice, 2))]
    resumed, _ = serve(fleet, "--state-dir", state)
    assert min(turn.cached for turn in exact_turns(resumed, fleet, chats)) > 100
    assert column(resumed, "history") == history
    assert set(column(resumed, "gaps")) == set(column(resumed, "restarts")) == {0}


def test_a_killed_pod_is_done_without_and_then_known_anew(fleet, pod, serve, dice, tmp_path):
    """One gateway sees the restart. Another is down meanwhile, and has the old process saved."""
    other = fleet[fleet.index(pod) - 1]
    pair, state = [pod, other], tmp_path / "state"
    gateway, _ = serve(pair)
    absent, process = serve([pod], "--state-dir", state)
    idle = begun_on(pod, new_chats(dice, 6))
    catch_up(gateway, pair)
    catch_up(absent, [pod])
    assert all(hit_on(pod, each, chat) > 100 for each in (gateway, absent) for chat in idle)
    process.terminate()
    process.wait(60)
    assert pod.name in saved_seqs(state)

    users = [[chat] for home in pair for chat in begun_on(home, new_chats(dice, 2))]
    client, dying, dead = openai_client(gateway), threading.Event(), threading.Event()

    def take_turn(chats, _):
        if len(chats[-1].turns) == 6:
            chats.append(Chat(chats[-1].dice, prose(chats[-1].dice, 100, 200), chats[-1].stream))
        began_after_the_kill = dead.is_set()
        try:
            chats[-1].go_on(client)
        except BROKEN:
            if began_after_the_kill or not dying.is_set() or chats[-1].pod == other.name:
                raise

    with traffic(users, take_turn, most_turns=5000) as wait_for_turns:
        wait_for_turns()
        endless = client.chat.completions.with_raw_response.create(
            model="smol",
            messages=[{"role": "system", "content": idle[0].system}, *idle[0].messages[:1]],
            stream=True,
            extra_body={"ignore_eos": True},
        )
        assert endless.headers["x-kvfold-pod"] == pod.name
        dying.set()
        pod.kill()
        dead.set()
        with pytest.raises(BROKEN):  # and not a clean end, which would pass for the whole reply
            list(endless.parse())
        wait_for_turns()
        wait_until(lambda: not gateway.pod(pod.name)["healthy"])
        served = gateway.pod(pod.name)["checks"]["requests"]
        pod.start(SHORT_BUFFER)
        wait_until_up(pod)
        wait_until(lambda: gateway.pod(pod.name)["healthy"])
        wait_until(lambda: gateway.pod(pod.name)["checks"]["requests"] > served, 120)
        wait_for_turns()

    wait_until(lambda: gateway.pod(pod.name)["history"] == "complete")
    assert column(gateway, "restarts") == [1, 0]
    returned, _ = serve([pod], "--state-dir", state)
    assert column(returned, "restarts") == [1]
    assert not any(hit_on(pod, each, chat) for each in (gateway, returned) for chat in idle)

    exact_turns(returned, [pod], idle[:2] * 2)
    chats = [*idle, *(chats[-1] for chats in users), *new_chats(dice, 4)]
    exact_turns(gateway, pair, chats)
    turns = exact_turns(gateway, pair, chats)
    assert min(turn.cached for turn in turns) > 100
    assert {turn.pod for turn in turns} == {pod.name, other.name}
    assert gateway.pod(pod.name)["history"] == "complete"


@pytest.mark.parametrize("at_once", [1, 8], ids=["sequential", "concurrent"])
def test_a_late_gateway_is_exact_from_the_second_turn(pod, at_once, serve, dice):
    with_buffer(SHORT_BUFFER, pod)
    systems = [prose(dice, 150, 300) for _ in range(3)]
    kinds = list(itertools.product(systems, [False, True], [(1, 3), (40, 120)]))
    older, newer = ([Chat(random.Random(dice.random()), *kind) for kind in kinds] for _ in range(2))
    begun_on(pod, older + older[::3])
    overrun_buffer(pod, dice)
    gateway, _ = serve([pod])
    assert column(gateway, "history") == ["partial"]

    chats, rounds = dice.sample(older + newer, 2 * len(kinds)), []
    with openai_client(gateway) as client, ThreadPoolExecutor(at_once) as pool:
        for _ in range(3):
            catch_up(gateway, [pod])
            rounds.append(list(pool.map(lambda chat: chat.go_on(client), chats)))

    first, later = rounds[0], rounds[1] + rounds[2]
    assert any(turn.predicted < turn.cached for turn in first)  # so there was something to mend
    assert all(turn.predicted <= turn.cached for turn in first)
    assert [turn.predicted for turn in later] == [turn.cached for turn in later]
    assert min(turn.cached for turn in later) > 100


@pytest.mark.parametrize("pod", ["swa", "mamba"], indirect=True)
def test_a_late_gateway_finds_a_prefix_again_once_an_unseen_copy_has_gone(pod, serve, dice):
    """A hybrid model stores a prefix anew for a branch. The removal of either copy looks alike."""

    def blocks(count):
        return dice.choices(range(100, 1000), k=16 * count)

    def complete(client, tokens):
        create = client.completions.with_raw_response.create
        reply = create(model="smol", prompt=[*tokens, 5], max_tokens=1)
        cached = reply.parse().usage.prompt_tokens_details.cached_tokens
        return int(reply.headers.get("x-kvfold-hit-tokens", 0)), cached

    with_buffer(SHORT_BUFFER, pod)
    prompt, direct = blocks(20), openai_client(pod)
    complete(direct, prompt + blocks(20))
    overrun_buffer(pod, dice)
    gateway, _ = serve([pod])
    through, turns = openai_client(gateway), []
    for _ in range(16):
        prompt += blocks(2)
        catch_up(gateway, [pod])
        turns.append(complete(through, prompt))
        complete(direct, blocks(400))  # in all, more than the cache holds

    assert [cached for _, cached in turns] == [0, *range(22 * 16, 52 * 16, 2 * 16)]
    assert all(predicted <= cached for predicted, cached in turns)
    assert sum(predicted < cached for predicted, cached in turns) == 1, turns
