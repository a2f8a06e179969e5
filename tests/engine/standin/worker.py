"""A worker that declares a KV cache, holds none, and answers with filler words.

Settings come from the environment:
  STANDIN_LAYOUT        full (default), swa (full + sliding window), mamba (full + Mamba)
  STANDIN_WINDOW        sliding window in tokens (128)
  STANDIN_REPLY_TOKENS  words in a reply before the end-of-sequence token (32)
  STANDIN_STEP_MS       time each engine step takes (0)
  STANDIN_TOKEN_MS      further time for each token computed in the step (0)
"""

import os
import time
import zlib
from dataclasses import dataclass

import torch
from vllm.lora.request import LoRARequest
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheLayerConfig,
    MambaSpec,
)
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

LAYOUT = os.environ.get("STANDIN_LAYOUT", "full")
WINDOW = int(os.environ.get("STANDIN_WINDOW", "128"))
REPLY_TOKENS = int(os.environ.get("STANDIN_REPLY_TOKENS", "32"))
STEP_MS = float(os.environ.get("STANDIN_STEP_MS", "0"))
TOKEN_MS = float(os.environ.get("STANDIN_TOKEN_MS", "0"))

# Whole words, so a reply sent back in the next turn encodes to the same ids.
WORDS = " red green blue river stone light water north south table paper house tree"


@dataclass
class Sequence:
    known: int  # tokens to compute before the first one is sampled
    end: int | None  # position of the end-of-sequence token
    seed: int

    @classmethod
    def start(cls, request: NewRequestData) -> "Sequence":
        prompt, params = request.prompt_token_ids or [], request.sampling_params
        end = None
        if params is not None and not params.ignore_eos:
            end = len(prompt) + max(REPLY_TOKENS, params.min_tokens)
        return cls(len(request.prefill_token_ids), end, zlib.crc32(repr(prompt).encode()))


@dataclass
class Step(AsyncModelRunnerOutput):
    """A result that, like an accelerator's, is ready only some time later."""

    output: ModelRunnerOutput
    ready_at: float

    def get_output(self) -> ModelRunnerOutput:
        time.sleep(max(0.0, self.ready_at - time.monotonic()))
        return self.output

    def get_kv_connector_output(self) -> None:
        return None


class StandInWorker(WorkerBase):
    def init_device(self) -> None:
        self.sequences: dict[str, Sequence] = {}
        self.loras: set[int] = set()
        self.step = Step(ModelRunnerOutput(req_ids=[]), 0.0)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        tokenizer = cached_tokenizer_from_config(self.model_config)
        self.words: list[int] = tokenizer.encode(WORDS, add_special_tokens=False)
        self.eos: int = tokenizer.eos_token_id

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """One layer for each KV-cache group, all with the same page size."""
        size, dtype = self.cache_config.block_size, torch.float16
        attention = AttentionSpec(size, num_kv_heads=1, head_size=64, dtype=dtype)
        state = MambaSpec(size, shapes=((attention.page_size_bytes // 2,),), dtypes=(dtype,))
        full = KVCacheLayerConfig(managers.FullAttentionManager.config(), attention)
        window = KVCacheLayerConfig(
            managers.SlidingWindowManager.config(sliding_window=WINDOW), attention
        )
        caching = self.cache_config.enable_prefix_caching
        mamba = KVCacheLayerConfig(
            managers.MambaManager.config(enable_prefix_caching=caching), state
        )
        layers = {"full": [full], "swa": [window, full], "mamba": [mamba, full]}[LAYOUT]
        return {f"model.layers.{i}.mixer": layer for i, layer in enumerate(layers)}

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        for req_id in scheduler_output.finished_req_ids:
            self.sequences.pop(req_id, None)
        running = scheduler_output.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for request in scheduler_output.scheduled_new_reqs:
            self.sequences[request.req_id] = Sequence.start(request)
            computed[request.req_id] = request.num_computed_tokens

        scheduled = scheduler_output.num_scheduled_tokens
        output = ModelRunnerOutput(
            req_ids=list(scheduled),
            sampled_token_ids=[self.sample(r, computed[r] + n) for r, n in scheduled.items()],
        )
        if not scheduled:
            return output
        cost = (STEP_MS + TOKEN_MS * scheduler_output.total_num_scheduled_tokens) / 1000
        self.step = Step(output, max(time.monotonic(), self.step.ready_at) + cost)
        return None

    def sample(self, req_id: str, position: int) -> list[int]:
        sequence = self.sequences[req_id]
        if position < sequence.known:
            return []
        if position == sequence.end:
            return [self.eos]
        return [self.words[(sequence.seed + position) % len(self.words)]]

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Step:
        return self.step

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        return 1 << 30

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        pass

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0.0, 0.0)

    def probe_forward(self) -> None:
        pass

    def execute_dummy_batch(self) -> None:
        pass

    def sleep(self, level: int = 1) -> None:
        pass

    def wake_up(self, tags: list[str] | None = None) -> None:
        pass

    def reset_encoder_cache(self) -> None:
        pass

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self.loras.add(lora_request.lora_int_id)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        self.loras.discard(lora_id)
        return True

    def list_loras(self) -> set[int]:
        return self.loras
