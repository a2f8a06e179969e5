"""Simulated pods that hold a router to the hand-over of vLLM's NIXL connector. No KV moves."""

import json
import uuid

from aiohttp import web

from kvfold.replay.pod.server import SimulatedPod
from kvfold.replay.pod.vocabulary import write_tokenizer


class HandoverPod(SimulatedPod):
    def __init__(self, tokenizer, name, leases):
        super().__init__(tokenizer)
        self.name, self.role, self._leases = name, name.rstrip("0123456789"), leases
        self.prefills = self.transfers = self.computed_alone = 0

    @property
    def config(self):
        return {"name": self.name, "url": self.url, "role": self.role}

    async def _complete(self, request):
        body = await request.json()
        api = "chat" if "messages" in body else "completions"
        params, prompts = body.get("kv_transfer_params"), self._render(body, api)
        if self.role == "prefill":
            return await self._prefill(request, body, prompts)
        if params is None:
            self.computed_alone += 1
        elif self._leases.pop(params.get("remote_request_id"), None) == (params, prompts):
            self.transfers += 1
        else:
            raise web.HTTPInternalServerError(text="no such lease, or it is of another prompt")
        return await super()._complete(request)

    async def _prefill(self, request, body, prompts):
        limit = body.get("max_completion_tokens", body.get("max_tokens"))
        is_sound = limit == len(prompts) == 1 and body.get("min_tokens", 0) <= 1
        is_sound &= not body.get("stream") and "stream_options" not in body
        if not is_sound or body.get("kv_transfer_params") != {"do_remote_decode": True}:
            raise web.HTTPBadRequest(text="that is no prefill")
        self.prefills += 1
        params = {
            "do_remote_prefill": True,
            "remote_engine_id": self.name,
            "remote_request_id": uuid.uuid4().hex,
            "remote_block_ids": [[1, 2], [2**63]],
            "remote_blocks_expiry_time": 0.1 + 0.2,
        }
        self._leases[params["remote_request_id"]] = params, prompts
        reply = json.loads((await super()._complete(request)).body)
        return web.json_response(reply | {"kv_transfer_params": params})


def handover_pods(enter, folder, *names):
    """A name is its pod's role, and perhaps a number."""
    tokenizer, leases = write_tokenizer(folder), {}
    return [enter(HandoverPod(tokenizer, name, leases)) for name in names]
