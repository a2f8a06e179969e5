"""Collects all that decides a block's bytes or its hash, beside the prompt and the page layout.

A setting or a variable counts unless it is listed here as harmless. So one that a later release
adds keeps pods apart.
"""

import dataclasses
import os
import re
from collections.abc import Mapping, Set
from pathlib import Path

import torch
import vllm
from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from .. import weights

SECTIONS = (
    "additional_config",
    "attention_config",
    "cache_config",
    "engram_config",
    "kernel_config",
    "mamba_config",
)
LOADERS_OF_FILES = (
    *("auto", "hf", "mistral", "pt", "gguf", "bitsandbytes", "dummy"),
    *("safetensors", "fastsafetensors", "instanttensor"),
    *("sharded_state", "runai_streamer", "runai_streamer_sharded"),
)
HARMLESS_SETTINGS = re.compile(
    r"""_.*
    # Covered by the weights' fingerprint, the model's own settings or the block hashes.
    | model | model_weights | revision | served_model_name | hf_config_path | hf_overrides
    | tokenizer.* | skip_tokenizer_init | (target|draft)_(model|parallel)_config
    # How much is cached, and for how long.
    | .*max_model_len | gpu_memory_utilization | num_[cg]pu_blocks.* | kv_offloading_.*
    | kv_cache_(memory_bytes|size_tokens|max_concurrency) | enable_extensible_kv_cache
    | prefix_cache_retention_interval | user_specified_.* | max_(cpu_)?loras | limit_per_prompt
    | mm_processor_cache_.* | mm_shm_.* | mm_ipc_.* | mm_tensor_ipc | skip_mm_profiling
    # Sampling, serving and starting.
    | seed | .*logprobs.* | logits_processors | .*generation_config | renderer_num_workers
    | hf_token | allowed_.* | enforce_eager | .*sleep_.* | enable_.*_(warmup|autotune)
    | download_dir | safetensors_.* | use_tqdm_on_load | release_weight_page_cache | device
    """,
    re.VERBOSE,
)
# Beside those that vLLM itself leaves out of the key of its compiled code.
HARMLESS_VARIABLES = re.compile(
    r""".*_(HOST|IP|PORT|PATH|DIR) | .*(TIMEOUT|MOONCAKE|_NIC_|USAGE|_LOG_|DEBUG).*
    | RAY_.* | VLLM_(DP|RAY|P2P|BUILD|CPU_OMP|LORA_RESOLVER|KV_EVENTS)_.*
    | VLLM_(CPU_NUM_OF_RESERVED_CPU|PROCESS_NAME_PREFIX|IMAGE_TAG|CONFIGURE_LOGGING)
    | VLLM_(ALLOW_RUNTIME_LORA_UPDATING|ALLOW_LONG_MAX_MODEL_LEN|ENABLE_RESPONSES_API_STORE)
    """,
    re.VERBOSE,
)


class Unshareable(Exception):
    """The engine works, but there is no way to know which other engines' KV equals its own."""


def of_engine(config: VllmConfig, device: torch.device) -> object:
    _refuse_unseen_weights(config)
    variables = envs.compile_factors() | {"video": envs.VLLM_VIDEO_LOADER_BACKEND}
    began_ns = int(config.instance_id.partition("_")[0])  # Ray adds a data-parallel rank to it
    facts = {
        "release": [vllm.__version__, torch.__version__],
        "namespace": config.kv_transfer_config.kv_connector_extra_config.get("namespace"),
        "models": [_of_model(model, began_ns) for model in models_of(config)],
        "draft": config.speculative_config if models_of(config)[1:] else None,
        "load": config.load_config,
        "settings": {name: getattr(config, name, None) for name in SECTIONS},
        "variables": {k: v for k, v in variables.items() if not HARMLESS_VARIABLES.fullmatch(k)},
        "seed": os.getenv("PYTHONHASHSEED"),
        "device": _of_device(device),
    }
    return plain(facts)


def plain(value: object) -> object:
    """Return the value as JSON data that is the same in every process, less harmless settings."""
    if hasattr(value, "to_json_string"):
        return value.to_json_string()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (f.name for f in dataclasses.fields(value))
        kept = (name for name in names if not HARMLESS_SETTINGS.fullmatch(name))
        return {name: plain(getattr(value, name, None)) for name in kept}
    if isinstance(value, Mapping):
        return dict(sorted((str(key), plain(each)) for key, each in value.items()))
    if isinstance(value, Set):
        return sorted(map(repr, value))
    return list(map(plain, value)) if isinstance(value, list | tuple) else repr(value)


def fingerprint(source: Path, pattern: str = "**", *, if_settled: bool = False) -> str:
    cache_dir = Path(envs.VLLM_CACHE_ROOT, "kvfold")
    return weights.fingerprint(source, cache_dir, pattern, if_settled=if_settled)


def models_of(config: VllmConfig) -> list[ModelConfig]:
    draft = config.speculative_config
    has_model = draft and draft.draft_model_config and draft.method != "ngram"
    return [config.model_config, *([draft.draft_model_config] if has_model else [])]


def source_of(model: ModelConfig) -> str:
    return str(getattr(model, "model_weights", "") or model.model)


def revision_of(model: ModelConfig) -> str:
    """Return the commit that vLLM resolved the model's revision to, or else the revision."""
    commit = getattr(model.revision, "resolved", None)
    return str(commit or getattr(model.hf_config, "_commit_hash", None) or model.revision)


def _refuse_unseen_weights(config: VllmConfig) -> None:
    if config.parallel_config.worker_extension_cls:
        raise Unshareable("--worker-extension-cls can change the weights unseen")
    reads_files = config.load_config.load_format in LOADERS_OF_FILES
    for model in models_of(config):  # Ultravox names other models, and loads their newest weights
        settings = vars(model.hf_config).items()
        reads_files &= not any(value and key.endswith("_model_id") for key, value in settings)
    if not (reads_files or "namespace" in config.kv_transfer_config.kv_connector_extra_config):
        fix = "set the option 'namespace', and change it whenever they change"
        raise Unshareable(f"the weights do not all come from the model's files; {fix}")


def _of_model(model: ModelConfig, began_ns: int) -> list[object]:
    """Return what identifies a model. `began_ns` is from before the engine read its weights."""
    source, files = source_of(model), None
    if os.path.exists(source):  # noqa: PTH110 (a name may be no valid path)
        files = fingerprint(Path(source))
        weights.refuse_if_changed(Path(source), began_ns)
        source = os.path.realpath(source)
    picks_factors = "longrope" in model.hf_config.to_json_string()
    return [source, files, revision_of(model), model, picks_factors and model.max_model_len]


def _of_device(device: torch.device) -> object:
    """Return what identifies the device. Page packing and 8-bit formats differ by hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    found = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return found and found[1]
