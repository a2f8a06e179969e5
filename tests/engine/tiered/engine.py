"""vLLM's scheduler and the connector's two sides, started in the order that an engine has."""

import contextlib
import copy
import functools
import os
import pickle
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import vllm
from vllm import config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_cache_interface import KVCacheTensor
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from kvfold.tier.vllm import worker

from ..truth.pod import cache_of, configure, layer, start_scheduler
from .model import LAYERS, WORD

MODEL = str(Path(sys.prefix).parent / "model")


def sent(message):
    return pickle.loads(pickle.dumps(message))


@functools.cache
def model_of(folder=MODEL, max_model_len=1024, overrides=(), **options):
    even_heads = {"num_attention_heads": 8, "num_key_value_heads": 2, **dict(overrides)}
    fixed = {"skip_tokenizer_init": True, "enforce_eager": True, "served_model_name": "m"}
    return config.ModelConfig(
        folder, max_model_len=max_model_len, hf_overrides=even_heads, **fixed, **options
    )


def settings_of(tier, layout, model=(), ranks=2, batch_tokens=256, drafts=0, **options):
    connector = config.KVTransferConfig(
        kv_connector="KvfoldConnector",
        kv_connector_module_path="kvfold.tier.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config=dict(tier),
    )
    options["parallel_config"] = config.ParallelConfig(tensor_parallel_size=ranks)
    if drafts:
        drafter = config.SpeculativeConfig(method="ngram", num_speculative_tokens=drafts)
        options["speculative_config"] = drafter
    model = copy.deepcopy(model_of(**dict(model)))
    settings = configure(model, layout, batch_tokens, connector, **options)
    model.model_arch_config.is_deepseek_mla = all("mla" in group.kind for group in layout.groups)
    return settings


def paged_cache(settings, layout, blocks, order):
    """Groups overlay one another, and each head keeps one value a position."""
    shapes = [(2, WORD // 2) if "mla" not in g.kind else (1, WORD) for g in layout.groups]
    each = [layer(group, *shape) for group, shape in zip(layout.groups, shapes, strict=True)]
    groups = [{f"{g}.{n}": one for n in range(LAYERS)} for g, one in enumerate(each)]
    page = max(one.spec.page_size_bytes for one in each)
    strides = (blocks * page, page) if order.startswith("L") else (page, LAYERS * page)
    tensors = [KVCacheTensor(LAYERS * blocks * page, list(names), *strides) for names in groups]
    cache = cache_of(settings, layout, blocks, tensors, groups)
    cache.kv_tp_replicas = (
        settings.parallel_config.world_size if settings.model_config.use_mla else 1
    )
    return cache


@contextlib.contextmanager
def running_engine(settings, cache, order):
    """Gives the scheduler, and each rank's connector and tensors."""
    with contextlib.ExitStack() as stack:
        ranks, memories, handshakes = [], [], {}
        for rank in range(settings.parallel_config.world_size):
            connector = KVConnectorFactory.create_connector(settings, KVConnectorRole.WORKER, cache)
            stack.callback(connector.shutdown)
            tensors = allocate_kv_cache(cache, torch.device("cpu"), KVCacheLayout[order])
            with mock.patch.multiple(
                worker,
                get_pp_group=functools.partial(SimpleNamespace, world_size=1, rank_in_group=0),
                get_tp_group=functools.partial(SimpleNamespace, rank_in_group=rank),
            ):
                connector.register_kv_caches(tensors)
            if handshake := connector.get_handshake_metadata():
                handshakes[0, rank] = sent(handshake)
            ranks.append(connector)
            memories.append(tensors)
        scheduler = start_scheduler(settings, cache)
        stack.callback(scheduler.connector.shutdown)
        scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshakes)
        yield scheduler, ranks, memories


def start_up(tier, layout, blocks=200, order="LBHNC", changes=(), environment=(), **options):
    """Gives the namespace, if any. `changes` are by path, and bypass vLLM's checks."""
    settings = settings_of(tier, layout, **options)
    cache = paged_cache(settings, layout, blocks, order)
    roots = SimpleNamespace(**vars(settings), config=settings, vllm=vllm, cache=cache)
    roots.group = cache.kv_cache_groups[-1]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        del os.environ["PYTHONHASHSEED"]
        os.environ.update(environment)
        for path, value in dict(changes).items():
            owner, _, name = path.rpartition(".")
            stack.enter_context(mock.patch.object(attrgetter(owner)(roots), name, value))
        _, ranks, _ = stack.enter_context(running_engine(settings, cache, order))
        handshake = ranks[0].get_handshake_metadata()
        return handshake and handshake.namespace.digest
