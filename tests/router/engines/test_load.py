import pytest

from kvfold.router.engines.load import Load, loads_by_rank, total_of

VLLM = b"""\
vllm:num_requests_running{engine="0",model_name="m"} 3.0
vllm:num_requests_running{engine="1",model_name="a} \\"engine=\\"0\\""} 1.0
# HELP vllm:num_requests_waiting Number of requests waiting.
vllm:num_requests_waiting{engine="0",model_name="m"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 9.0
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 2.5e-01
vllm:cache_config_info{block_size="16",engine="0",mamba_block_size="64",num_gpu_blocks="200"} 1.0
vllm:cache_config_info{block_size="16",engine="1",kv_cache_size_tokens="900",num_gpu_blocks="2"} 1.0
"""
SGLANG = b"""\
sglang:num_running_reqs{dp_rank="1",tp_rank="0"} 4.0
sglang:num_running_reqs{dp_rank="1",tp_rank="1"} 4.0
sglang:num_queue_reqs{dp_rank="1"} 1.0
sglang:token_usage{dp_rank="1"} 0.5
"""


def test_each_rank_has_its_own_load_and_its_share_of_the_blocks():
    assert loads_by_rank(VLLM, 2) == {0: Load(5, 2, 0.25, 1600), 1: Load(1, 0, None, 900)}


def test_engines_that_are_one_target_add_up():
    assert total_of(loads_by_rank(VLLM, 1).values()) == Load(6, 2, 0.25, 2500)


def test_sleep_and_generated_tokens_are_read_for_each_engine():
    page = b"""\
vllm:engine_sleep_state{engine="0",sleep_state="awake"} 1.0
vllm:engine_sleep_state{engine="0",sleep_state="discard_all"} 0.0
vllm:engine_sleep_state{engine="1",sleep_state="awake"} 0.0
vllm:engine_sleep_state{engine="1",sleep_state="discard_all"} 1.0
vllm:generation_tokens_total{engine="0"} 2e13
"""
    loads = loads_by_rank(page, 2).values()
    assert [(each.is_asleep, each.generated_tokens) for each in loads] == [
        (False, 2e13),
        (True, None),
    ]


def test_sglang_is_read_too():
    assert loads_by_rank(SGLANG, 2) == {1: Load(5, 1, 0.5, None)}


def test_a_sample_needs_no_labels():
    assert loads_by_rank(b"vllm:num_requests_running 2 1700000000\r\n", 1)[0].requests == 2


@pytest.mark.parametrize("value", [b"NaN", b"+Inf", b"-1", b"1e300", b"many", b"\xff"])
def test_a_senseless_sample_is_passed_over(value):
    assert loads_by_rank(b"<html>\nvllm:num_requests_running{} " + value, 1) == {}


def test_sglangs_total_is_not_replaced_by_the_count_of_one_priority():
    samples = [(b"", 40), (b"5", 30), (b"-1", 10)]
    page = b"".join(b'sglang:num_running_reqs{priority="%b"} %d\n' % each for each in samples)
    assert loads_by_rank(page, 1)[0].requests == 40
