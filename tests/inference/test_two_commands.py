"""`kvfold tier --size`, two pods with `$(kvfold pod-flags)`, and a gateway with only their URLs."""

import shlex

import pytest

from kvfold.config.addresses import DEFAULT_TIER
from kvfold.tier.location import is_listening
from tests.engine.pods import EnginePod, running_pods
from tests.inference.conftest import BLOCKS, LONGEST
from tests.inference.pods import BLOCK, ENVIRONMENT, ask, cpu_flags, new_prompt, post, reset
from tests.inference.test_tier import ask_as_predicted, own_hit
from tests.servers import KVFOLD, run_kvfold, wait_until
from tests.tier.plain import plain_tier

pytestmark = pytest.mark.timeout(900)


class FlaggedPod(EnginePod):
    def command_line(self, command, publisher):
        return ["sh", "-c", f'exec "$@" $({shlex.join(KVFOLD)} pod-flags)', "sh", *command]


def test_the_gateway_learns_the_tier_and_forgets_it(stack, tmp_path_factory, start_gateway):
    if is_listening(DEFAULT_TIER):
        pytest.skip("the pods would find this machine's own tier")
    runtime = tmp_path_factory.mktemp("run")
    (folder := runtime / "kvfold").mkdir()
    tier = stack.enter_context(plain_tier(folder, size=64 << 20))
    environment = ENVIRONMENT | {"XDG_RUNTIME_DIR": str(runtime)}
    options = {"model": "tiny-hybrid", "environment": environment, "kind": FlaggedPod}
    flags = cpu_flags(BLOCKS, LONGEST, ())
    first, second = stack.enter_context(running_pods([""] * 2, runtime, flags, **options))
    gateway = start_gateway(first.url, second.url)

    def tiers():
        return [pod["tier"] and pod["tier"]["events"] for pod in gateway.pods()]

    def loads_as_predicted():
        (events,) = wait_until(lambda: {c.events.events for c in tier.clients()}, 60)
        wait_until(lambda: tiers() == [events] * 2, 60)
        prompt = new_prompt(8 * BLOCK + 10)
        expected = own_hit(first, prompt)
        reset(first)
        ask(first, new_prompt(5))  # an idle pod does not announce its reset
        both = dict.fromkeys([first.name, second.name], 8 * BLOCK)
        wait_until(lambda: gateway.hits(prompt, model="smol") == both)
        assert ask_as_predicted(gateway, prompt, loaded=8 * BLOCK) == expected

    loads_as_predicted()
    assert len({pod["events"] for pod in gateway.pods() if pod["subscribed"]}) == 2
    assert "ok      tier" in run_kvfold("doctor", "--pod", second.url).stdout

    tier.kill()
    wait_until(lambda: tiers() == [None, None])
    tier.start()
    wait_until(lambda: len(tier.clients()) == 4, 60)
    loads_as_predicted()

    post(second, "/collective_rpc", method="reload_weights")
    ask(second, new_prompt(5))
    wait_until(lambda: [bool(each) for each in tiers()] == [True, False], 60)
