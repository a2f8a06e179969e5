"""KV tensors that vLLM has laid out, to a tier and back. Run it with an engine's Python:

python -m pytest --noconftest tests/inference/round_trips.py
"""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvfold.tier.client import ChunkBlocks, Client
from kvfold.tier.layout import Group, Layout, Namespace
from kvfold.tier.pages import Transfer
from kvfold.tier.vllm import tensors
from tests.tier.rig import running_tier, text

BLOCKS, LAYERS = 24, 3
ATTENTION = kv.FullAttentionSpec(block_size=16, num_kv_heads=2, head_size=8, dtype=torch.float16)
PADDED = replace(ATTENTION, page_size_padded=ATTENTION.page_size_bytes + 64)
MAMBA = kv.MambaSpec(  # of 102 bytes, which are no whole number of words
    block_size=16, shapes=((3, 5), (9, 2)), dtypes=(torch.half, torch.float), page_size_padded=128
)
CASES = {
    **{layout.name: (ATTENTION, layout, None) for layout in KVCacheLayout},
    **{f"split-{name}": (ATTENTION, KVCacheLayout[name], 4) for name in ("LBHNC", "LBNHC")},
    **{f"padded-{name}": (PADDED, KVCacheLayout[name], None) for name in ("LBNHC", "BLHNC")},
    **{f"mamba-{name}": (MAMBA, KVCacheLayout[name], None) for name in ("LBHNC", "BLHNC")},
}
NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_CUDA)])
in_each_case = pytest.mark.parametrize("case", CASES)


class Cache:
    """Random bytes. Group 0 has every layer, and group 1 overlays two that are not neighbours."""

    def __init__(self, case, device="cpu", raw=None):
        spec, layout, kernel_block = CASES[case]
        size = LAYERS * BLOCKS * spec.page_size_bytes
        if raw is None:
            raw = torch.randint(-128, 128, (64 + size,), dtype=torch.int8, device=device)
        by_layer, by_block, *_ = kv.compute_layout_strides(spec, BLOCKS, LAYERS, layout)
        place = kv.KVCacheTensor(size, list(map(str, range(LAYERS))), by_layer, by_block, offset=64)
        layers = kv.create_kv_cache_views(raw, spec, BLOCKS, layout, place, kernel_block)
        self.case, self.raw, self.groups = case, raw, [layers, layers[::2]]
        self.runs = [tensors.runs_of(group, BLOCKS) for group in self.groups]
        self.page_bytes = tuple(sum(run.length for run in runs) for runs in self.runs)

    def host_pages(self):
        return tensors.host_pages(self.runs, BLOCKS)

    def device_pages(self):
        return tensors.DevicePages(self.runs, BLOCKS, self.raw.device)

    def on(self, device):
        return Cache(self.case, raw=self.raw.to(device, copy=True))

    def with_pages(self, source, copies):
        """Its bytes after those (group, source's block, own block), by plain indexing."""
        result = self.on("cpu")
        for group, theirs, ours in copies:
            for to, of in zip(result.groups[group], source.groups[group], strict=True):
                if ours is not None:
                    to.chunk(BLOCKS)[ours].copy_(of.chunk(BLOCKS)[theirs])
        return result.raw


@pytest.fixture(scope="module", params=["shm", "inline"])
def tier(request, tmp_path_factory):
    with running_tier(tmp_path_factory.mktemp("tier"), request.param) as tier:
        yield tier


@pytest.fixture(autouse=True)
def _several_batches(monkeypatch):
    monkeypatch.setattr(tensors, "STAGING_BYTES", 4 * ATTENTION.page_size_bytes * LAYERS)


def client_of(tier, cache, pages, name):
    layout = Layout(name, (Group("full_attention", 16),) * 2, (cache.page_bytes,))
    space = Namespace("m", layout, 32)
    client = Client(tier.address, "engine", space, pages, timeout_s=30, key=tier.key)
    assert client.transport == tier.transport
    return client


def in_pieces(prompt, blocks):
    each = iter(blocks)
    return [ChunkBlocks(h, {g: [next(each), next(each)] for g in (0, 1)}) for h in prompt.hashes()]


def store(client, prompt, blocks):
    contents = [prompt.content(chunk) for chunk in range(prompt.chunks)]
    assert client.store(None, in_pieces(prompt, blocks), contents)


@in_each_case
@pytest.mark.parametrize(
    ("device", "pages_of"),
    [
        ("cpu", Cache.host_pages),
        ("cpu", Cache.device_pages),
        pytest.param("cuda", Cache.device_pages, marks=NO_CUDA),
    ],
)
def test_pages_come_back_in_other_blocks_and_nothing_else_changes(
    tier, case, device, pages_of, request
):
    source, target, prompt = Cache(case, device), Cache(case, device), text(1, chunks=4)
    stored, loaded = (random.sample(range(BLOCKS), 16) for _ in range(2))
    loaded[0] = loaded[7] = None
    copies = zip(itertools.cycle([0, 0, 1, 1]), stored, loaded)
    before, expected = source.on("cpu").raw, target.with_pages(source, copies)
    with closing(client_of(tier, source, pages_of(source), request.node.name)) as client:
        store(client, prompt, stored)
    with closing(client_of(tier, target, pages_of(target), request.node.name)) as client:
        assert client.retrieve(in_pieces(prompt, loaded))
    assert torch.equal(target.raw.cpu(), expected)
    assert torch.equal(source.raw.cpu(), before)


@in_each_case
@on_each_device
@pytest.mark.parametrize("to_pool", [True, False], ids=["store", "load"])
def test_both_kinds_of_pages_agree_on_a_slot_of_scattered_spans(case, device, to_pool):
    host, moves, end = Cache(case), [], 0
    other = host.on(device)
    for group, blocks in (0, [5, None, 2]), (1, [None, 9]), (0, [23, 0, 7, 8, 1]), (1, [4]):
        size = len(blocks) * host.page_bytes[group]
        cuts = itertools.pairwise([0, *sorted(random.sample(range(1, size), 3)), size])
        moves.append(Transfer(group, blocks, tuple((end + size - b, b - a) for a, b in cuts)))
        end += size + 3
    noise = random.randbytes(end)
    pools = bytearray(noise), bytearray(noise)
    host.host_pages().copy(moves, memoryview(pools[0]), to_pool=to_pool)
    other.device_pages().copy(moves, memoryview(pools[1]), to_pool=to_pool)
    assert pools[0] == pools[1]
    assert (pools[0] != noise) == to_pool
    assert torch.equal(host.raw, other.raw.cpu())


@on_each_device
@pytest.mark.parametrize(("case", "runs"), [("BLHNC", 1), ("LBNHC", 3), ("LHBNC", 6)])
def test_runs_are_as_few_as_the_layout_allows(case, runs, device):
    layers = Cache(case, device).groups[0]
    found = tensors.runs_of(layers + layers[:1], BLOCKS)
    assert len(found) == runs
    assert sum(run.length for run in found) == LAYERS * ATTENTION.page_size_bytes


@NO_CUDA
def test_on_cuda_a_store_from_another_thread_waits_for_the_engines_work(tier, caplog):
    source, target, prompt = Cache("LBNHC", "cuda"), Cache("LBNHC"), text(2, chunks=1)
    pages = source.device_pages()
    with closing(client_of(tier, source, pages, "late")) as client, ThreadPoolExecutor(1) as thread:
        torch.cuda._sleep(10**9)  # cycles
        source.raw.fill_(7)
        ready = pages.mark()
        thread.submit(lambda: (ready(), store(client, prompt, range(4)))).result()
    expected = target.with_pages(source, zip([0, 0, 1, 1], range(4), range(4), strict=True))
    with closing(client_of(tier, target, target.host_pages(), "late")) as client:
        assert client.retrieve(in_pieces(prompt, range(4)))
    assert torch.equal(target.raw, expected)
    assert "cannot be pinned" not in caplog.text
