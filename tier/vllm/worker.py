"""The connector in a worker: it describes the pages, and starts the copies."""

import hashlib
import json
import math

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

from ..copier import Copier
from ..layout import Layout, Namespace
from ..planner import Store
from . import engine, identity, tensors, watch
from .faults import suppress_and_log
from .messages import Plan

NOTHING = Store(None, [], [])


class WorkerSide:
    """Starts the copies. It may refuse any, since only it knows which weights the engine has."""

    def __init__(
        self, config: VllmConfig, cache: KVCacheConfig, kv_caches: dict[str, torch.Tensor]
    ) -> None:
        own = None
        try:
            watch.begin(config)
            device, blocks = next(iter(kv_caches.values())).device, cache.num_blocks
            if device.type not in ("cpu", "cuda"):
                raise engine.Unsupported(f"a KV cache on {device.type}")
            specs = engine.specs_of(cache)
            layers = {name: spec for group in specs for name, spec in group.items()}
            forms = [_form(config, n, spec, kv_caches.get(n), blocks) for n, spec in layers.items()]
            runs = [tensors.runs_of([kv_caches[name] for name in group], blocks) for group in specs]
            page_bytes = tuple(sum(run.length for run in each) for each in runs)
            own = page_bytes, [forms, identity.of_engine(config, device)]
        finally:  # the other stages wait for this one
            stages, stage, rank = _gather(own)
        self.namespace = _namespace(config, cache, stages)

        self._gpu = tensors.DevicePages(runs, blocks, device) if device.type == "cuda" else None
        pages = self._gpu or tensors.host_pages(runs, blocks)
        rank += stage * config.parallel_config.tensor_parallel_size
        self._client = engine.connect(config, self.namespace, pages, rank)
        self.copier = Copier(self._client)
        self._has_left = False

    def start(self, plan: Plan) -> None:
        """Start the plan's copies, after the step's own work. A CPU engine also waits for them."""
        if not (plan.loads or plan.stores):
            return
        ready, is_marked = _at_once, False
        with suppress_and_log("starting a copy to or from the tier"):
            ready, is_marked = self._gpu.mark() if self._gpu else _at_once, True
        for request, pieces in plan.loads.items():
            is_safe = is_marked and watch.history.may_load(plan.adapters.get(request))
            self.copier.load(request, pieces if is_safe else None, ready)
        for store_id, store in plan.stores.items():
            is_safe = is_marked and watch.history.may_store(plan.adapters.get(store_id))
            self.copier.store(store_id, store if is_safe else NOTHING, ready)
        if not self._gpu:
            self.copier.wait()

    def leave_if_changed(self) -> bool:
        """Disconnect if the weights may have changed. Return True only from the call that does."""
        if self._has_left or not watch.history.has_changed:
            return False
        self._has_left = True
        with suppress_and_log("leaving the tier"):
            self._client.close()
        return True


def _at_once() -> None:
    pass


_Stage = tuple[tuple[int, ...], object]  # each group's bytes a block, and all that decides them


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
    return f"{name} {backend} {identity.plain(spec)} {tensors.form_of(layer, blocks)}"


def _gather(own: _Stage | None) -> tuple[list[_Stage | None], int, int]:
    """Return every pipeline stage's layout, this stage's number, and this worker's rank in it."""
    pipeline = get_pp_group()
    stages = [own] * pipeline.world_size
    if pipeline.world_size > 1:
        torch.distributed.all_gather_object(stages, own, group=pipeline.cpu_group)
    return stages, pipeline.rank_in_group, get_tp_group().rank_in_group


def _namespace(config: VllmConfig, cache: KVCacheConfig, found: list[_Stage | None]) -> Namespace:
    stages = [stage for stage in found if stage]
    if len(stages) < len(found):
        raise identity.Unshareable("another pipeline stage runs without it")
    facts = json.dumps(stages)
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
