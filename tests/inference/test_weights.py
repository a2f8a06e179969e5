"""Adapters and weights that change, on real inference. The tier must never bring back the old."""

import json
import os
import random
import shutil
import time
from array import array
from pathlib import Path

import pytest

from kvfold.tier.weights import SETTLED_NS
from tests.engine.pods import wait_until_up
from tests.inference.conftest import BLOCKS, LONGEST
from tests.inference.pods import (
    BLOCK,
    ENVIRONMENT,
    connector_flags,
    cpu_flags,
    cpu_pods,
    post,
    reset,
)
from tests.servers import wait_until
from tests.tier.rig import running_tier

pytestmark = pytest.mark.timeout(900)

MODEL, LAYERS, HIDDEN, KV_SIZE, RANK = "tiny-hybrid", 4, 128, 64, 8
HIT = 4 * BLOCK


def prompt_of(seed, length=HIT + 10):
    """Fixed, since two weights could give one text for some prompt."""
    return random.Random(seed).choices(range(100, 40_000), k=length)


def write_adapter(folder, seed):
    """It changes every layer's keys and values."""
    r, header, data = random.Random(seed), {}, b""
    for name in (f"{n}.self_attn.{kind}_proj" for n in range(LAYERS) for kind in "kv"):
        for part, shape in {"A": (RANK, HIDDEN), "B": (KV_SIZE, RANK)}.items():
            start = len(data)
            data += array("f", [r.gauss(0, 0.3) for _ in range(shape[0] * shape[1])]).tobytes()
            tensor = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
            header[f"base_model.model.model.layers.{name}.lora_{part}.weight"] = tensor
    listed = json.dumps(header).encode()
    listed += b" " * (-len(listed) % 8)
    settings = {"r": RANK, "lora_alpha": RANK, "target_modules": ["k_proj", "v_proj"]}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    (folder / "new").write_bytes(len(listed).to_bytes(8, "little") + listed + data)
    (folder / "new").replace(folder / "adapter_model.safetensors")


def let_settle(folder):
    """Until then, the adapter's requests would pass the tier by whatever its weights."""
    wait_until(lambda: time.time_ns() > folder.stat().st_ctime_ns + SETTLED_NS)


class Node:
    def __init__(self, tier, pod, adapter, flags):
        self.tier, self.pod, self.adapter, self.flags = tier, pod, adapter, flags

    def ask(self, prompt, model="sql", **fields):
        """The cached tokens and the text."""
        usual = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
        body = post(self.pod, "/v1/completions", model=model, prompt=prompt, **usual, **fields)
        usage, choices = (body.json()[key] for key in ("usage", "choices"))
        return usage["prompt_tokens_details"]["cached_tokens"], choices[0]["text"]

    def load(self, prompt, model="sql"):
        """With the pod's own cache empty."""
        reset(self.pod)
        return self.ask(prompt, model)

    def computed(self, prompt, model="sql"):
        """The text that the present weights give, as no cache has a new salt."""
        return self.ask(prompt, model, cache_salt=os.urandom(8).hex())[1]

    def reload(self, seed):
        write_adapter(self.adapter, seed)
        where = {"lora_name": "sql", "lora_path": str(self.adapter)}
        post(self.pod, "/v1/load_lora_adapter", **where, load_inplace=True)
        let_settle(self.adapter)

    def restart(self):
        self.pod.kill()
        flags = cpu_flags(BLOCKS, LONGEST, self.flags)
        self.pod.start(flags=flags, model=MODEL, environment=ENVIRONMENT)
        wait_until_up(self.pod)

    def stored_bytes(self):
        return self.tier.status().counters.stored_bytes


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    write_adapter(folder / "sql", 1)
    with running_tier(folder, size=64 << 20) as tier:
        flags = [*connector_flags(tier), "--enable-lora", "--lora-modules", f"sql={folder}/sql"]
        with cpu_pods(MODEL, 1, folder, BLOCKS, LONGEST, flags) as (pod,):
            yield Node(tier, pod, folder / "sql", flags)


# These run in order, on one pod.
def test_an_adapter_replaced_before_a_restart_gives_the_new_weights_text(node):
    prompt, late, plain = map(prompt_of, (1, 2, 3))
    old, base = node.ask(prompt)[1], node.ask(plain, "smol")[1]
    assert node.load(prompt) == (HIT, old)
    write_adapter(node.adapter, 2)
    let_settle(node.adapter)
    node.ask(late)  # the files are new, but the pod's weights are not
    node.restart()
    assert node.ask(plain, "smol") == (HIT, base)
    new = node.computed(prompt)
    assert new != old
    assert node.ask(prompt) == (0, new)
    assert node.ask(late) == (0, node.computed(late))
    assert node.load(prompt) == (HIT, new)


def test_an_adapter_reloaded_in_place_gives_the_new_weights_text(node):
    prompt, stale = prompt_of(4), prompt_of(5)
    old = node.ask(prompt)[1]
    node.ask(stale)
    node.reload(3)
    stored = node.stored_bytes()
    assert node.ask(stale + prompt_of(6, BLOCK))[0] == HIT  # vLLM's own cache is not emptied
    assert node.stored_bytes() == stored
    new = node.computed(prompt)
    assert new != old
    assert node.load(prompt) == (0, new)
    node.reload(2)
    assert node.load(prompt) == (HIT, old)


@pytest.mark.parametrize(("level", "kept"), [(0, HIT), (1, 0)])
def test_a_pod_that_has_slept_uses_the_tier_again(node, level, kept):
    before, after = prompt_of(10 + level), prompt_of(20 + level)
    old = node.ask(before, "smol")[1]
    with node.pod.asleep(level):
        pass
    assert node.load(before, "smol") == (kept, old)  # vLLM has the tier emptied from level 1
    new = node.ask(after, "smol")[1]
    assert node.load(after, "smol") == (HIT, new)


def test_weights_reloaded_in_place_end_the_sharing(node, tmp_path):
    other = shutil.copytree(Path(os.environ["KVFOLD_TEST_ENGINE"], MODEL), tmp_path / "other")
    words = array("I", (other / "model.safetensors").read_bytes())
    words[-400_000:] = words[:-400_001:-1]  # the last layers, backwards
    (other / "model.safetensors").write_bytes(words)
    prompt = prompt_of(7)
    old = node.ask(prompt, "smol")[1]
    assert node.load(prompt, "smol") == (HIT, old)
    stored = node.stored_bytes()
    post(node.pod, "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(other)})
    new = node.computed(prompt, "smol")
    assert new != old
    assert node.load(prompt, "smol") == (0, new)
    assert node.stored_bytes() == stored
    wait_until(lambda: not any(each.transport == "shm" for each in node.tier.clients()))


def test_a_sleep_that_discards_the_weights_ends_the_sharing(node):
    node.restart()
    prompt = prompt_of(8)
    text = node.ask(prompt, "smol")[1]
    assert node.load(prompt, "smol") == (HIT, text)
    with node.pod.asleep(2):
        stored = node.stored_bytes()
    assert node.ask(prompt, "smol") == node.load(prompt, "smol") == (0, text)
    assert node.stored_bytes() == stored
