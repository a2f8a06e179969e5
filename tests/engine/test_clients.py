"""The official openai and anthropic clients, through `kvfold serve`, to two real vLLM pods.

Both pods want a key and store responses. Only the first has the adapter.
"""

import json
import random

import anthropic
import openai
import pytest

from kvfold.router.engines.load import Load, loads_by_rank
from tests.engine.apis import APIS
from tests.engine.chats import Chat, anthropic_client, catch_up, openai_client, prose, serving
from tests.engine.pods import running_pods
from tests.servers import wait_until

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:deprecated$")]

KEY = "pod-key"
ADAPTER = "pirate"
MAX_RUNNING = 2  # requests on a pod; any more wait
CACHE_TOKENS = 4096 * 16
LONG_REPLY = 6000  # tokens, which take a minute
HELLO = [{"role": "user", "content": "Hello"}]

each_api = pytest.mark.parametrize("api", APIS)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def adapter_folder(tmp_path_factory):
    """The stand-in worker needs no weights."""
    folder = tmp_path_factory.mktemp("adapter")
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def pods(tmp_path_factory, adapter_folder):
    with running_pods(
        ["full", "full"],
        tmp_path_factory.mktemp("pods"),
        flags=[
            *("--api-key", KEY, "--enable-lora", "--enable-prompt-token-ids"),
            *("--max-num-seqs", str(MAX_RUNNING)),
        ],
        first_flags=["--lora-modules", f"{ADAPTER}={adapter_folder}"],
        environment={
            "VLLM_ENABLE_RESPONSES_API_STORE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "STANDIN_STEP_MS": "10",
            "STANDIN_REPLY_TOKENS": "12",
        },
    ) as pair:
        yield pair


@pytest.fixture(scope="module")
def gateway(pods, tmp_path_factory):
    with serving(pods, tmp_path_factory, KEY) as gateway:
        yield gateway


@pytest.fixture
def client(gateway, stack):
    return stack.enter_context(openai_client(gateway, KEY))


@pytest.fixture
def dice(request):
    """Each test has its own prompts, since the pods keep those of the others."""
    return random.Random(request.node.name)


@pytest.fixture
def take_turn(gateway, pods):
    def take_turn(chat, key=KEY, server=gateway):
        catch_up(gateway, pods)
        connect = anthropic_client if chat.api == "messages" else openai_client
        with connect(server, key) as client:
            return chat.go_on(client)

    return take_turn


@pytest.fixture
def ask_at_length(portal, dice):
    """Starts a chat with a very long reply. Cancelling the future is the client's leaving."""

    async def ask(server, stream):
        async with openai_client(server, KEY, openai.AsyncOpenAI) as client:
            reply = await client.chat.completions.create(
                model="smol",
                messages=[{"role": "user", "content": prose(dice, 1000, 1000)}],
                stream=stream,
                extra_body={"min_tokens": LONG_REPLY},
            )
            return [chunk async for chunk in reply] if stream else reply

    return lambda server, stream=False: portal.start_task_soon(ask, server, stream)


def new_chat(dice, api, stream=False, **options):
    return Chat(random.Random(dice.random()), prose(dice, 100, 200), stream, api=api, **options)


def assert_exact_and_at_home(chat):
    cached = [turn.cached for turn in chat.turns]
    assert [turn.predicted for turn in chat.turns] == cached
    assert cached[0] == 0
    assert cached == sorted(set(cached))
    assert len({turn.pod for turn in chat.turns}) == 1


def settled_checks(gateway):
    wait_until(lambda: not any(pod["in_flight"] for pod in gateway.pods()))
    checks = [pod["checks"] for pod in gateway.pods()]
    return {key: sum(each[key] for each in checks) for key in ("agreed", "over", "under")}


def total(pods, metric):
    return sum(pod.metric(metric) for pod in pods)


def stored_on(pod, dice):
    """A response that no gateway has seen."""
    with openai_client(pod, KEY) as client:
        return client.responses.create(model="smol", input=prose(dice, 100, 200))


def errors_of(api):
    return anthropic if api == "messages" else openai


@each_api
@whole_and_streamed
def test_each_turn_goes_home_and_is_predicted_exactly(gateway, take_turn, dice, api, stream):
    before = settled_checks(gateway)
    chats = [new_chat(dice, api, stream) for _ in range(2)]
    for chat in [*chats, *reversed(chats), *chats]:  # an order that no rotation would keep at home
        take_turn(chat)
    for chat in chats:
        assert_exact_and_at_home(chat)
    assert settled_checks(gateway) == before | {"agreed": before["agreed"] + 6}


@whole_and_streamed
def test_a_response_is_continued_and_retrieved_where_it_is_stored(client, dice, stream):
    homes, cached, previous = set(), [], openai.omit
    for _ in range(4):
        reply = client.responses.with_raw_response.create(
            model="smol", input=prose(dice, 50, 100), previous_response_id=previous, stream=stream
        )
        response = list(reply.parse())[-1].response if stream else reply.parse()
        retrieved = client.responses.with_raw_response.retrieve(previous := response.id)
        assert retrieved.parse().output_text == response.output_text != ""
        homes |= {reply.headers["x-kvfold-pod"], retrieved.headers["x-kvfold-pod"]}
        cached.append(response.usage.input_tokens_details.cached_tokens)
    assert len(homes) == 1
    assert cached == sorted(set(cached))


def test_a_background_response_is_polled_until_it_is_complete(client, dice):
    queued = client.responses.create(model="smol", input=prose(dice, 50, 100), background=True)
    assert queued.status == "queued"
    wait_until(lambda: client.responses.retrieve(queued.id).status == "completed")
    assert client.responses.retrieve(queued.id).output_text


def test_stored_responses_are_found_and_cancelled_after_a_restart(pods, tmp_path_factory, dice):
    long = {"max_output_tokens": LONG_REPLY, "extra_body": {"ignore_eos": True}}
    with serving(pods, tmp_path_factory, KEY) as gateway, openai_client(gateway, KEY) as client:
        first = client.responses.create(model="smol", input=prose(dice, 100, 200))
        generated = total(pods, "generation_tokens_total")
        running = client.responses.create(model="smol", input="Go on", background=True, **long)
        wait_until(lambda: total(pods, "num_requests_running") == 1)
    with serving(pods, tmp_path_factory, KEY) as gateway, openai_client(gateway, KEY) as client:
        assert client.responses.cancel(running.id).status == "cancelled"
        wait_until(lambda: total(pods, "num_requests_running") == 0)
        assert total(pods, "generation_tokens_total") - generated < LONG_REPLY
        assert client.responses.retrieve(first.id).output_text == first.output_text
        for pod in pods:
            reply = client.responses.with_raw_response.create(
                model="smol", input="And then?", previous_response_id=stored_on(pod, dice).id
            )
            assert reply.headers["x-kvfold-pod"] == pod.name
            assert reply.parse().usage.input_tokens_details.cached_tokens >= 100
        with pytest.raises(openai.NotFoundError, match="resp_never_made"):
            client.responses.retrieve("resp_never_made")


def test_counted_tokens_are_those_of_the_prompt(gateway, dice):
    request = {"model": "smol", "system": prose(dice, 100, 200), "messages": HELLO}
    with anthropic_client(gateway, KEY) as client:
        counted = client.messages.count_tokens(**request).input_tokens
        usage = client.messages.create(**request, max_tokens=1).usage
    cached = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    assert counted == usage.input_tokens + cached > 100


@each_api
def test_an_adapter_goes_to_its_pod_and_shares_no_block_with_the_base(pods, take_turn, dice, api):
    chat = new_chat(dice, api, model=ADAPTER)
    for chat.stream in (False, True, False):
        take_turn(chat)
    assert_exact_and_at_home(chat)
    assert chat.pod == pods[0].name

    chat.model = "smol"
    as_base = take_turn(chat)
    assert as_base.predicted == as_base.cached == 0

    chat = new_chat(dice, api)
    take_turn(chat, server=pods[0])
    chat.model = ADAPTER
    as_adapter = take_turn(chat)
    assert as_adapter.predicted == as_adapter.cached == 0


def test_an_adapter_is_served_from_its_loading_to_its_unloading(
    pods, client, take_turn, adapter_folder, dice
):
    def tell_pod(action):
        body = {"lora_name": "poet", "lora_path": str(adapter_folder)}
        with openai_client(pods[1], KEY) as direct:
            direct.post(f"/{action}_lora_adapter", body=body, cast_to=str)

    def listed():
        return {model.id for model in client.models.list()}

    assert listed() == {"smol", ADAPTER}
    tell_pod("load")
    for chat in [new_chat(dice, api, model="poet") for api in ("chat", "messages")]:
        for _ in range(3):
            take_turn(chat)
        assert_exact_and_at_home(chat)
        assert chat.pod == pods[1].name
    assert listed() == {"smol", ADAPTER, "poet"}
    tell_pod("unload")
    with pytest.raises(anthropic.NotFoundError):
        take_turn(chat)
    wait_until(lambda: listed() == {"smol", ADAPTER})


@each_api
def test_a_wrong_key_gets_401_though_the_gateway_has_the_right_one(take_turn, dice, api):
    with pytest.raises(errors_of(api).AuthenticationError) as refusal:
        take_turn(new_chat(dice, api), key="wrong")
    assert "x-kvfold-pod" not in refusal.value.response.headers


@each_api
@whole_and_streamed
def test_a_pods_400_is_the_clients_own_error(gateway, take_turn, dice, api, stream):
    with pytest.raises(errors_of(api).BadRequestError, match="8192") as refusal:
        take_turn(new_chat(dice, api, stream, words=(9000, 9000)))
    assert "x-kvfold-pod" in refusal.value.response.headers
    assert [pod["problem"] for pod in gateway.pods()] == [None, None]


@each_api
def test_the_gateways_404_is_the_clients_own_error(take_turn, dice, api):
    with pytest.raises(errors_of(api).NotFoundError, match="no pod serves the model 'nobody'"):
        take_turn(new_chat(dice, api, model="nobody"))


def test_a_clients_kv_transfer_params_cannot_replace_the_prompt(pods, client):
    def prompt_tokens(client, **extra):
        reply = client.chat.completions.create(model="smol", messages=HELLO, extra_body=extra)
        return reply.usage.prompt_tokens

    params = {"prompt_token_ids": [100, 101, 102]}
    with openai_client(pods[0], KEY) as direct:
        assert prompt_tokens(direct, kv_transfer_params=params) == 3
    assert prompt_tokens(client, kv_transfer_params=params) == prompt_tokens(client) > 3


def test_a_clients_report_mode_cannot_make_a_pod_announce_blocks_again(pods, client, dice):
    pod, prompt = pods[0], dice.choices(range(100, 1000), k=100)

    def complete(client, **xargs):
        extra = {"vllm_xargs": xargs}
        client.completions.create(model=ADAPTER, prompt=prompt, max_tokens=1, extra_body=extra)

    complete(client)
    stored = pod.newest_seq()
    complete(client, kv_cache_report_mode="full")
    assert pod.newest_seq() == stored
    with openai_client(pod, KEY) as direct:
        complete(direct, kv_cache_report_mode="full")
    wait_until(lambda: pod.newest_seq() == stored + 1)


@whole_and_streamed
def test_a_client_that_leaves_ends_the_pods_work(gateway, pods, ask_at_length, stream):
    generated = total(pods, "generation_tokens_total")
    asking = ask_at_length(gateway, stream)
    wait_until(lambda: total(pods, "num_requests_running") == 1)
    asking.cancel()
    wait_until(lambda: total(pods, "num_requests_running") == 0)
    assert total(pods, "generation_tokens_total") - generated < LONG_REPLY
    wait_until(lambda: not any(pod["in_flight"] for pod in gateway.pods()))


def test_a_real_metrics_page_gives_load_and_capacity(pods, ask_at_length):
    def load():
        found = loads_by_rank(pods[0].metrics().encode(), ranks=1)[0]
        assert found.generated_tokens is not None
        return found._replace(generated_tokens=None)

    idle = Load(requests=0, waiting=0, used_share=0, capacity_tokens=CACHE_TOKENS)
    assert load() == idle
    asking = [ask_at_length(pods[0]) for _ in range(MAX_RUNNING + 1)]
    wait_until(lambda: pods[0].metric("num_requests_running") == MAX_RUNNING)
    wait_until(lambda: pods[0].metric("num_requests_waiting") == 1)
    least = pods[0].metric("kv_cache_usage_perc")
    busy = load()
    most = pods[0].metric("kv_cache_usage_perc")
    for each in asking:
        each.cancel()
    assert (busy.requests, busy.waiting) == (MAX_RUNNING + 1, 1)
    assert 0 < least <= busy.used_share <= most
    wait_until(lambda: load() == idle)
