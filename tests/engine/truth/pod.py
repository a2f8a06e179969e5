"""vLLM's scheduler, with scripted tokens and copies in place of a worker."""

import math
from types import SimpleNamespace

import torch
from vllm import SamplingParams, config
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

PAGE = 1 << 16  # the bytes of any block, as the CPU tier counts them
MANAGERS = {  # for each kind, the manager and its name for a group's span
    "full_attention": (managers.FullAttentionManager, None),
    "mla_attention": (managers.FullAttentionManager, None),
    "sink_full_attention": (managers.SinkFullAttentionManager, "sink_len"),
    "sliding_window": (managers.SlidingWindowManager, "sliding_window"),
    "sliding_window_mla": (managers.SlidingWindowManager, "sliding_window"),
    "chunked_local_attention": (managers.ChunkedLocalAttentionManager, "attention_chunk_size"),
}


def layer(group, heads=1, head_size=64, dtype=torch.float16):
    if group.kind == "mamba":
        state = specs.MambaSpec(group.block, shapes=((heads, head_size),), dtypes=(dtype,))
        return managers.MambaManager.layer_config(state, enable_prefix_caching=True)
    manager, span = MANAGERS[group.kind]
    spec = specs.MLAAttentionSpec if "mla" in group.kind else specs.AttentionSpec
    attention = spec(group.block, num_kv_heads=heads, head_size=head_size, dtype=dtype)
    return manager.layer_config(attention, **({span: group.span} if span else {}))


def build_scheduler(model, layout, r):
    tokens = r.randint(900, 1500) if layout.cpu_chunk else r.randint(1200, 2600)
    blocks = sum(tokens // group.block for group in layout.groups)
    tier = config.KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={
            "cpu_bytes_to_use": blocks * r.randint(2, 4) * PAGE,
            "blocks_per_chunk": layout.cpu_chunk,
            "self_describing_kv_events": layout.described,
            "offload_prompt_only": r.random() < 0.7,
        },
    )
    settings = configure(model, layout, r.randint(130, 400), tier if layout.cpu_chunk else None)
    groups = [{str(i): layer(group)} for i, group in enumerate(layout.groups)]
    tensors = [specs.KVCacheTensor(blocks * PAGE, ["0"], PAGE, PAGE)]
    cache = cache_of(settings, layout, blocks, tensors, groups)
    cache.global_kv_cache_groups = tuple(cache.kv_cache_groups)
    cache.pipeline_stages = (specs.KVCacheStage(PAGE, frozenset().union(*groups)),)
    return start_scheduler(settings, cache)


def configure(model, layout, batch_tokens, connector, is_async=False, caching=True, **others):
    settings = config.VllmConfig(
        model_config=model,
        cache_config=config.CacheConfig(
            block_size=min(group.block for group in layout.groups),
            enable_prefix_caching=caching,
            prefix_match_unit=layout.unit,
            enable_mamba_shared_prefix_checkpoint=layout.junctions,
        ),
        scheduler_config=config.SchedulerConfig(
            max_model_len=model.max_model_len,
            is_encoder_decoder=False,
            max_num_batched_tokens=batch_tokens,
            max_num_seqs=32,
            async_scheduling=is_async,
        ),
        kv_events_config=config.KVEventsConfig(enable_kv_cache_events=True, publisher="null"),
        kv_transfer_config=connector,
        **others,
    )
    settings.num_hash_lookahead_tokens = layout.lookahead  # otherwise it takes a draft model
    return settings


def cache_of(settings, layout, blocks, tensors, groups):
    settings.cache_config.num_gpu_blocks = blocks
    retention = layout.retention and layout.retention * math.lcm(*(g.block for g in layout.groups))
    groups = [specs.KVCacheGroup.from_layers(layers) for layers in groups]
    return specs.KVCacheConfig(blocks, tensors, groups, retention)


def start_scheduler(settings, cache):
    block, unit = utils.resolve_kv_cache_block_sizes(cache, settings)
    alignment = utils.resolve_cache_hit_alignment_tokens(cache, settings, block, unit)
    cache.hash_block_size, cache.cache_hit_alignment_tokens = unit, alignment
    kind = settings.scheduler_config.get_scheduler_cls()
    scheduler = kind(settings, cache, StructuredOutputManager(settings), block, unit)
    scheduler.num_prefill_lookahead = settings.num_hash_lookahead_tokens
    scheduler.max_num_encoder_input_tokens = 10_000  # the model has no encoder to budget for
    scheduler.encoder_cache_manager = EncoderCacheManager(10_000)
    return scheduler


class Pod:
    def __init__(self, scheduler, layout, r, publish):
        self.scheduler, self.layout, self.r = scheduler, layout, r
        self.scheduler.kv_event_publisher = SimpleNamespace(publish=publish)
        utils.init_none_hash(sha256)
        unit = self.scheduler.hash_block_size
        self.hasher = utils.get_request_block_hasher(unit, sha256, layout.lookahead)
        self.replies = {}  # by request
        self.copies = {}  # by job: the step at which it ends, and the request if it is a load

    def request(self, name, prompt, max_tokens=1):
        lora = prompt.lora and LoRARequest(prompt.lora, sum(prompt.lora.encode()), "adapter")
        images = [
            MultiModalFeatureSpec(None, "image", image, PlaceholderRange(offset, length))
            for image, offset, length in prompt.images
        ]
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        keys = {"mm_features": images, "lora_request": lora, "cache_salt": prompt.salt}
        return Request(name, prompt.tokens, sampling, None, block_hasher=self.hasher, **keys)

    def submit(self, prompt, reply):
        name = str(len(self.replies))
        self.replies[name] = reply
        self.scheduler.add_request(self.request(name, prompt, len(reply)))

    def abort(self):
        if live := [name for name, q in self.scheduler.requests.items() if not q.is_finished()]:
            self.scheduler.finish_requests(self.r.choice(live), RequestStatus.FINISHED_ABORTED)

    def step(self):
        plan = self.scheduler.schedule()
        output = ModelRunnerOutput(req_ids=list(plan.num_scheduled_tokens))
        for name in output.req_ids:
            request = self.scheduler.requests[name]
            token = self.replies[name][request.num_output_tokens]
            caught_up = request.num_computed_tokens >= request.num_tokens
            output.sampled_token_ids.append([token] if caught_up else [])
        if self.layout.cpu_chunk:
            output.kv_connector_output = self.copy(plan.kv_connector_metadata)
        self.scheduler.update_from_output(plan, output)

    def copy(self, jobs):
        """Ends each copy within two steps, or at once if the scheduler needs its blocks."""
        now, urgent = self.scheduler.current_step, jobs.jobs_to_flush or ()
        for number, job in (jobs.store_jobs | jobs.load_jobs).items():
            loader = job.req_id if number in jobs.load_jobs else None
            self.copies[number] = now + self.r.randint(0, 2), loader
        ended = [job for job, (end, _) in self.copies.items() if end <= now or job in urgent]
        loaded = {name for job in ended if (name := self.copies.pop(job)[1])}
        report = OffloadingWorkerMetadata(dict.fromkeys(ended, 1))
        return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=report)

    def observe(self, prompt):
        """The hit that admitting the prompt would count, or None if it would wait for a copy."""
        request, connector = self.request("query", prompt), self.scheduler.connector
        hit = gpu = self.scheduler.kv_cache_manager.get_computed_blocks(request)[1]
        if connector:
            whole = gpu - gpu % self.scheduler.block_size  # a load replaces a partial block
            connector.on_new_request(request)
            loaded, _ = connector.get_num_new_matched_tokens(request, whole)
            # Nothing public withdraws a request without waiting for the next step.
            connector.connector_scheduler._release_step()
            connector.connector_scheduler._remove_request("query")
            if loaded is None:
                return None
            hit = min(max(gpu, whole + loaded), len(prompt.tokens) - 1)
        return {"hit_tokens": hit, "gpu_tokens": gpu}
