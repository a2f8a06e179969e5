"""LMCache's engine, in its own environment. It reads a measure's name and a shape from each line,
and answers with the figures, or with what was wrong.
"""

import functools
import itertools
import json
import os
import sys
from typing import Any

import torch
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey
from lmcache.v1.multiprocess.transfer_context.worker_transfer import create_transfer_context
from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

from .measure import WrongAnswer
from .tier_engine import BLOCK, CHUNK, HEAD_SIZE, Engine, Memory, Shape

TIMEOUT_S = 30
MAX_POLLS = 10_000
PAGES = CHUNK // BLOCK
Keys = tuple[IPCCacheServerKey, IPCCacheServerKey]  # a worker's, and the scheduler's
_ids = itertools.count(1)


class LMCache(Engine[Keys]):
    def __init__(self, memory: Memory, client: Any, shape: Shape) -> None:
        super().__init__(memory, shape)
        number = next(_ids)
        self._client, self._model = client, f"m{number}"
        kv = torch.frombuffer(memory.kv, dtype=torch.bfloat16)
        layers = kv.view(shape.layers, shape.blocks, shape.heads, BLOCK, 2 * HEAD_SIZE)
        self._kv = {f"layer{i}": layer for i, layer in enumerate(layers)}
        self._worker = create_transfer_context(
            self._kv, instance_id=number, req_client=client, mode="engine_driven"
        )
        hints = {"kv_layout": "HND"}
        self._worker.register(self._kv, self._model, 1, PAGES, TIMEOUT_S, layout_hints=hints)
        transport = type(self._worker.engine_driven_context).__name__
        if "shm" not in transport.lower():
            raise WrongAnswer(f"{self} has the transport {transport}")

    def key(self, tokens: bytes) -> Keys:
        end, request = self.shape.chunks * CHUNK, f"r{next(_ids)}"
        key = IPCCacheServerKey(self._model, 1, 0, tokens, 0, end, request, num_kv_readers=1)
        return key, key.no_worker_id_version()

    def store(self, key: Keys, blocks: list[int]) -> bool:
        return self._copy(self._worker.submit_store, key[0], blocks)

    def retrieve(self, key: Keys, blocks: list[int]) -> bool:
        return self._copy(self._worker.submit_retrieve, key[0], blocks)

    def look_up(self, key: Keys) -> int:
        self._client.lookup(key[1], 1).result(TIMEOUT_S)
        for _ in range(MAX_POLLS):
            found = self._client.query_prefetch_status(key[1].request_id).result(TIMEOUT_S)
            if found is not None:
                return int(found) * CHUNK
        raise WrongAnswer(f"{self} did not finish a lookup")

    def finish(self, key: Keys, *, was_retrieved: bool) -> None:
        if not was_retrieved:
            self._client.free_lookup_locks(key[1], 1).result(TIMEOUT_S)
        self._client.end_session(key[1].request_id).result(TIMEOUT_S)

    def clear(self) -> None:
        self._client.clear(True).result(TIMEOUT_S)

    def _copy(self, submit: Any, key: IPCCacheServerKey, blocks: list[int]) -> bool:
        return bool(submit(key.request_id, key, self._kv, [blocks], None, PAGES).result(TIMEOUT_S))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever LMCache prints is not an answer
    client = RequestClientFactory.create(sys.argv[1])
    engine = functools.cache(functools.partial(LMCache, Memory(), client))
    for name, shape in map(json.loads, sys.stdin):
        try:
            answer = getattr(engine(Shape(*shape)), name)()
        except WrongAnswer as error:
            answer = str(error)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
