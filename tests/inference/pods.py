"""vLLM pods that compute for real, on the CPU."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import httpx

from tests.engine.pods import running_pods
from tests.servers import wait_until

BLOCK = 32
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parents[2] / "build/import-root"),
    "PYTHONDONTWRITEBYTECODE": "",  # or each process compiles vLLM anew
    "TORCHDYNAMO_DISABLE": "1",  # the first request for logprobs would compile for minutes
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker shares the engine's process
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}


class Answer(NamedTuple):
    cached: int
    logprobs: list[dict[str, float]]  # of the likeliest tokens, at each step


def cpu_flags(blocks, longest, others):
    usual = (
        f"--dtype float32 --kv-cache-memory-bytes 1G --block-size {BLOCK} "
        f"--num-gpu-blocks-override {blocks} --max-model-len {longest}"
    )
    return [*usual.split(), *others]


def cpu_pods(model, count, logs, blocks, longest, flags=(), **options):
    flags = cpu_flags(blocks, longest, flags)
    return running_pods([""] * count, logs, flags, model=model, environment=ENVIRONMENT, **options)


def connector_flags(tier):
    settings = {
        "kv_connector": "KvfoldConnector",
        "kv_connector_module_path": "kvfold.tier.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": tier.options,
    }
    return ["--kv-transfer-config", json.dumps(settings)]


def new_prompt(length):
    """Tokens that no cache has seen."""
    return random.choices(range(100, 40_000), k=length)


def post(server, path, **body):
    reply = httpx.post(server.url + path, json=body, trust_env=False, timeout=120)
    assert reply.status_code == 200, reply.text
    return reply


def complete(server, prompt, **fields):
    usual = {"model": "smol", "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    usual |= {"logprobs": 5, "return_tokens_as_token_ids": True}
    return post(server, "/v1/completions", prompt=prompt, **usual | fields)


def answer_in(reply):
    body = reply.json()
    cached = body["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Answer(cached, body["choices"][0]["logprobs"]["top_logprobs"])


def ask(server, prompt, **fields):
    return answer_in(complete(server, prompt, **fields))


def reset(pod):
    """Empty its own cache. It refuses while a store holds blocks."""
    wait_until(lambda: post(pod, "/reset_prefix_cache").json()["success"])
