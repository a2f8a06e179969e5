"""The tier's connector under vLLM's own scheduler, with a forward pass that checks all it reads."""

import math
import multiprocessing
import os
import random
import subprocess
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ResolvedRevision

from kvfold.tier.allocator import ALIGNMENT
from tests.engine.truth.layouts import LAYOUTS, Layout, full, mamba
from tests.tier.rig import running_tier

REPOSITORY = Path(__file__).parents[2]
SEED = os.environ.get("KVFOLD_TEST_SEED", "1")
CALL_TIMEOUT_S = 300
TIER_TOKENS = 2400
SERVED = [
    *("full-keys", "mla", "sink", "window-mla", "local", "rounds"),
    *("window-keys", "window-finer", "window-coarser", "window-coprime", "window-only-sparse"),
    *("mamba", "mamba-windows", "mamba-only"),
    *("partial-known-keys", "partial-window", "partial-junctions", "partial-unused-full"),
    *("full-lookahead-keys", "window-finer-lookahead", "mamba-lookahead"),
    *("partial-known-lookahead-keys", "partial-unknown-lookahead"),
]
# In the pod's own cache, as docs/engines.md has it.
ESTIMATED = ("mamba-only", "window-only-sparse", "partial-junctions", "partial-unknown")
HYBRID = Layout([full(16), mamba(16)])
ON_A_HUB = {"model_config.model": "another/model"}
NO_LOAD, LOADED, FAILED = (0, 0), (1, 0), (0, 1)

pytestmark = pytest.mark.timeout(2 * CALL_TIMEOUT_S)


class EngineError(Exception):
    pass


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """Calls a function of tiered/, in one process of vLLM's environment."""
    root, engine = tmp_path_factory.mktemp("imports"), Path(os.environ["KVFOLD_TEST_ENGINE"])
    (root / "kvfold").symlink_to(REPOSITORY)
    (root / "tests").symlink_to(REPOSITORY / "tests")
    (root / "adapter").mkdir()  # where the requests' adapters are
    (root / "adapter/adapter_config.json").write_text("{}")
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(engine / "cache"),
        "VLLM_LOGGING_LEVEL": "ERROR",
        "OMP_NUM_THREADS": "1",
        "PYTHONHASHSEED": SEED,
    }
    ours, theirs = multiprocessing.Pipe()
    command = [engine / "venv/bin/python", "-m", "tests.engine.tiered.main", str(theirs.fileno())]
    options = {"cwd": root, "env": os.environ | environment, "pass_fds": [theirs.fileno()]}

    def call(name, **options):
        ours.send((name, options))
        assert ours.poll(CALL_TIMEOUT_S)
        result, error = ours.recv()
        if error:
            raise EngineError(error)
        return result

    with ours, subprocess.Popen(command, **options) as process:
        theirs.close()
        yield call
        process.kill()


@pytest.fixture
def simulate(call, tmp_path_factory):
    def simulate(name, transport="shm", **options):
        r = random.Random(f"{name} {SEED}")
        layout = LAYOUTS[name](r, r.choice([8, 12, 16]), r.choice([1, 2]))
        if layout.shuffled:
            r.shuffle(layout.groups)
        copies = 1 if "mla" in name else 2
        chunks = TIER_TOKENS // math.lcm(*(group.block for group in layout.groups))
        parts = sum(group.kind != "mamba" for group in layout.groups) or 0.25
        size = int(chunks * parts * copies) * ALIGNMENT
        with running_tier(tmp_path_factory.mktemp("tier"), transport, size) as tier:
            where = {"tier": tier.options, "events": tier.events}
            tally = call("simulate", **where, layout=layout, seed=r.random(), **options)
            return tally, tier.status().counters

    return simulate


@pytest.fixture(scope="module")
def with_tier(call, tmp_path_factory):
    with running_tier(tmp_path_factory.mktemp("tier"), size=64 << 20) as tier:
        yield partial(call, tier=tier.options)


@pytest.fixture
def start_up(with_tier):
    return partial(with_tier, "start_up", layout=HYBRID)


@pytest.mark.parametrize("name", SERVED)
def test_all_that_a_pod_reads_is_right_and_its_hits_are_predicted(simulate, name):
    tally, counters = simulate(name)
    assert tally["used loads"] > 15
    assert tally["longer in the tier"] > tally["queries"] / 20
    assert all(tally[each] for each in ("failed loads", "aborted loads", "preemptions"))
    assert counters.evicted_chunks
    assert (
        tally["tier hits mispredicted"] == tally["unexplained"] == tally["own hits too high"] == 0
    )
    assert tally["whole hits mispredicted"] == 0 or name.startswith(ESTIMATED)


def test_the_kv_of_a_rejected_draft_is_never_stored(simulate):
    tally, _ = simulate("window", drafts=3)
    assert tally["rejected drafts"] > 100
    assert tally["used loads"] > 15


def test_copies_may_go_inline_and_end_within_their_step(simulate):
    tally, _ = simulate("mamba-windows", "inline", lag=0)
    assert tally["used loads"] > 15


@pytest.mark.parametrize("sabotage", ["unpinned blocks", "swapped ranks"])
@pytest.mark.parametrize("name", ["window", "mamba-only"])
def test_the_check_sees_wrong_kv(simulate, name, sabotage):
    with pytest.raises(EngineError, match="WrongKV: group"):
        simulate(name, sabotage=sabotage, lag=12)  # so that blocks are reused before their copy


def test_nothing_is_stored_with_prefix_caching_off(simulate):
    _, counters = simulate("full", caching=False)
    assert counters.stored_bytes == counters.lookups == 0


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"vllm.__version__": "0.31.2"}, "vLLM 0.31.2"),
        ({"kv_transfer_config.kv_load_failure_policy": "fail"}, "kv_load_failure_policy"),
        ({"kv_transfer_config.kv_connector_extra_config": {"teir": "x"}}, "did you mean 'tier'"),
        ({"kv_transfer_config.kv_connector_extra_config": {"tier": 5}}, "must be a string"),
        ({"kv_transfer_config.kv_connector_extra_config": {"tier": "http://x"}}, "that 'tier'"),
        ({"kv_transfer_config.kv_connector_extra_config": {"tier": "127.0.0.1:1"}}, "'key_file'"),
        ({"kv_transfer_config.kv_connector_extra_config": {"events": "on"}}, "only be 'auto'"),
        ({"parallel_config.decode_context_parallel_size": 2}, "--decode-context-parallel-size"),
        ({"parallel_config.prefill_context_parallel_size": 2}, "--prefill-context-parallel-size"),
        ({"parallel_config.nnodes": 2}, "--nnodes"),
        ({"config.diffusion_config": True}, "a diffusion model"),
        ({"config.speculative_config": SimpleNamespace(method="eagle")}, "'eagle' drafts"),
        ({"cache_config.prefix_caching_hash_algo": "xxhash"}, "without PYTHONHASHSEED"),
        (ON_A_HUB, "weights that it cannot identify, another/model"),
        ({"group.host_resident": True}, "KV-cache group 1, a MambaManager"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(start_up, changes, named):
    with pytest.raises(EngineError, match=f"KvfoldConnector cannot serve .*{named}"):
        start_up(changes=changes)


def test_pods_share_a_namespace_only_if_their_kv_is_the_same(start_up):
    assert start_up() == start_up(blocks=300, batch_tokens=128, is_async=True)
    own = {
        "VLLM_NIXL_SIDE_CHANNEL_PORT": "5601",
        "VLLM_CPU_OMP_THREADS_BIND": "0-1",
        "VLLM_DP_RANK": "1",
        "CUDA_VISIBLE_DEVICES": "3",
    }
    assert start_up() == start_up(environment=own, model={"max_model_len": 512, "seed": 5})
    others = [
        {},
        {"ranks": 1},
        {"order": "LBNHC"},
        {"layout": Layout([full(32), mamba(32)])},
        {"layout": Layout([full(16), mamba(16)], lookahead=1)},
        {"model": {"dtype": "float32"}},
        {"changes": {"model_config.served_model_name": "another"}},
        *(
            {"changes": ON_A_HUB | {"model_config.revision": ResolvedRevision(c * 40)}}
            for c in "ab"
        ),
        {"changes": {"model_config.revision": "v2"}},
        {"changes": {"model_config.quantization": "fp8"}},
        {"changes": {"model_config.hf_config.rms_norm_eps": 0.5}},
        {"changes": {"cache_config.cache_dtype": "fp8"}},
        {"changes": {"cache_config.prefix_caching_hash_algo": "sha256_cbor"}},
        {"changes": {"vllm.__version__": "0.35.1"}},
        {"environment": {"PYTHONHASHSEED": "7"}},
        *({"environment": {"VLLM_SSM_CONV_STATE_LAYOUT": each}} for each in ("SD", "DS")),
        {"environment": {"VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1"}},
        {"environment": {"VLLM_VIDEO_LOADER_BACKEND": "another"}},
        {"changes": {"cache_config.kv_sharing_fast_prefill": True}},
        {"changes": {"attention_config.use_non_causal": True}},
        {"changes": {"mamba_config.enable_stochastic_rounding": True}},
        {"changes": {"config.additional_config": {"of a plugin": 1}}},
    ]
    digests = [start_up(**options) for options in others]
    assert all(digests)
    assert [o for o, digest in zip(others, digests, strict=True) if digests.count(digest) > 1] == []


@pytest.mark.parametrize(
    "changes",
    [
        {"parallel_config.worker_extension_cls": "trainer.Extension"},
        {"load_config.load_format": "model_share"},
        {"load_config.load_format": "tensorizer"},
        {"load_config.load_format": "npcache"},  # which reads copies that it once made
        {"config.instance_id": "0"},  # so the model's files are younger than the engine
        {"vllm.__version__": "1.0.0", "group.host_resident": True},
    ],
    ids=["extension", "peers", "another loader", "copies", "changed files", "newer release"],
)
def test_an_engine_whose_kv_cannot_be_identified_starts_without_the_tier(start_up, changes):
    assert start_up(changes=changes) is None


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("the same", None),
        ("a new hook", "the hook on_step is new"),
        ("a new argument", "the hook reset_cache now takes self, scope"),
        ("a moved class", "CacheHitSource"),
        ("a moved function", "has no to_event_extra_keys"),
        ("a moved method", "_load_adapter"),
    ],
)
def test_a_newer_release_serves_and_has_the_tier_unless_it_differs(with_tier, change, named):
    load, said = with_tier("newer_release", change=change)
    assert load == (NO_LOAD if named else LOADED)
    assert ("running without the tier" in said and named in said) if named else not said


def test_a_model_that_names_another_for_its_weights_starts_without_the_tier(start_up):
    assert start_up(model={"overrides": (("text_model_id", "another/model"),)}) is None


def test_a_data_parallel_engine_under_ray_has_the_tier(start_up):
    named = start_up(changes={"config.instance_id": f"{time.time_ns()}_dp1"})
    assert named == start_up() is not None


def test_an_adapter_that_is_rolled_back_stores_no_kv_of_the_weights_between(with_tier, tmp_path):
    assert with_tier("rolled_back", folder=str(tmp_path)) == 0


def test_the_scheduler_reads_an_adapter_once_and_not_while_it_is_new(with_tier, tmp_path):
    assert with_tier("adapter_written", folder=str(tmp_path)) == [(NO_LOAD, 0), (LOADED, 1)]


def test_a_request_names_its_source_and_a_malformed_one_is_ignored(with_tier):
    good, bad = ["192.0.2.1:5603", "[2001:db8::1]:5603"], [7, None, [], "", "node:1", "1" * 5000]
    given = [*({"kvfold_pull_from": each} for each in good + bad), {}]
    assert with_tier("sources_named", given=given) == good + [None] * (len(bad) + 1)


def test_an_image_may_have_a_name_of_any_length(with_tier):
    assert with_tier("image_named", uuid="u" * 17_000) == [NO_LOAD, LOADED, NO_LOAD]


@pytest.mark.parametrize(
    ("path", "load"),
    [
        ("client.Client.fetch", NO_LOAD),
        ("planner.Planner.load", FAILED),
        ("client.Client.retrieve", FAILED),
        ("planner.Planner.is_due", LOADED),
        ("vllm.engine.RequestChunks.content", LOADED),
        ("client.Client.store", LOADED),
    ],
)
def test_a_fault_of_the_connector_fails_no_request_and_leaks_no_block(with_tier, path, load):
    assert with_tier("broken", path=f"kvfold.tier.{path}") == (load, NO_LOAD, LOADED)


def test_the_handshake_can_be_repeated_with_stores_under_way(with_tier):
    with_stores, new_threads = with_tier("wake_ups")
    assert (with_stores > 2, new_threads) == (True, 0)


@pytest.mark.parametrize(
    ("method", "arguments", "changes_weights"),
    [
        ("reload_weights", (), True),
        ("start_weight_update", (), True),
        ("update_weights", ({},), True),
        ("sleep", (2,), True),
        ("sleep", (1,), False),
        ("has_incomplete_weight_update", (), False),
    ],
)
def test_a_pod_whose_weights_change_leaves_the_tier(with_tier, method, arguments, changes_weights):
    called = {"method": method, "arguments": arguments, "changes_weights": changes_weights}
    expected = (FAILED, NO_LOAD, NO_LOAD) if changes_weights else (LOADED,) * 3
    assert with_tier("worker_called", **called) == expected
