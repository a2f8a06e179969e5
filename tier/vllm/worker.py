"""The connector in a worker: it describes the pages, and starts the copies."""

import hashlib
import json
import math

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

from ..layout import Layout, Namespace
from ..mover import Mover
from . import engine, tensors
from .messages import Plan


class WorkerSide:
    def __init__(
        self, config: VllmConfig, cache: KVCacheConfig, kv_caches: dict[str, torch.Tensor]
    ) -> None:
        blocks, specs = cache.num_blocks, engine.specs_of(cache)
        layers = {name: spec for group in specs for name, spec in group.items()}
        forms = [_form(config, n, spec, kv_caches.get(n), blocks) for n, spec in layers.items()]
        runs = [tensors.runs_of([kv_caches[name] for name in group], blocks) for group in specs]
        page_bytes = tuple(sum(run.length for run in each) for each in runs)
        stages, stage, rank = _gather((page_bytes, forms))
        self.namespace = _namespace(config, cache, stages)

        device = next(iter(kv_caches.values())).device
        if device.type not in ("cpu", "cuda"):
            raise engine.Unsupported(f"a KV cache on {device.type}")
        self._gpu = tensors.DevicePages(runs, blocks, device) if device.type == "cuda" else None
        pages = self._gpu or tensors.host_pages(runs, blocks)
        rank += stage * config.parallel_config.tensor_parallel_size
        self.mover = Mover(engine.connect(config, self.namespace, pages, rank))

    def start(self, plan: Plan) -> None:
        """Call it after the step's own work. A CPU engine has no idle hardware, so it waits."""
        if not (plan.loads or plan.stores):
            return
        ready = self._gpu.mark() if self._gpu else lambda: None
        for request, pieces in plan.loads.items():
            self.mover.load(request, pieces, ready)
        for job, store in plan.stores.items():
            self.mover.store(job, store, ready)
        if not self._gpu:
            self.mover.wait()


_Stage = tuple[tuple[int, ...], list[str]]  # each group's bytes a block, and each layer's form


def _form(
    config: VllmConfig, name: str, spec: KVCacheSpec, layer: torch.Tensor | None, blocks: int
) -> str:
    if not isinstance(layer, torch.Tensor) or layer.shape[0] % blocks:
        raise engine.Unsupported(f"the layer {name}, whose cache is not one tensor of blocks")
    seen = layer.numel() * layer.element_size() // blocks
    if seen != spec.num_heads * spec.num_states * spec.state_content_size_bytes:
        raise engine.Unsupported(f"the layer {name}, whose tensor shows {seen} bytes of a page")
    module = config.compilation_config.static_forward_context.get(name)
    backend = module.get_attn_backend().__name__ if hasattr(module, "get_attn_backend") else None
    types = getattr(spec, "dtypes", None) or spec.dtype
    return f"{name} {backend} {types} {tensors.form_of(layer, blocks)}"


def _gather(own: _Stage) -> tuple[list[_Stage], int, int]:
    """Every pipeline stage's, the number of this stage, and this worker's rank in it."""
    pipeline = get_pp_group()
    stages = [own] * pipeline.world_size
    if pipeline.world_size > 1:
        torch.distributed.all_gather_object(stages, own, group=pipeline.cpu_group)
    return stages, pipeline.rank_in_group, get_tp_group().rank_in_group


def _namespace(config: VllmConfig, cache: KVCacheConfig, stages: list[_Stage]) -> Namespace:
    facts = json.dumps([engine.identity_of(config), stages], sort_keys=True, default=repr)
    groups = engine.groups_of(cache)
    layout = Layout(
        hashlib.sha256(facts.encode()).hexdigest(),
        groups,
        tuple(page_bytes for page_bytes, _ in stages),
        engine.lookahead_of(config),
    )
    return Namespace(
        config.model_config.served_model_name,
        layout,
        math.lcm(*(group.block_size for group in groups)),  # the block that the scheduler counts in
        len(stages) * config.parallel_config.tensor_parallel_size,
        engine.ranks_share_one_copy(config, cache),
    )
