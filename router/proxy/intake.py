"""How each kind of forwarded request becomes a `Job`."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from starlette.requests import Request

from ...indexer import Prompt
from ..app.gateway import Gateway
from ..engines import native
from ..fleet.fleet import Candidates
from ..net.bodies import Body, header, read_body, read_bytes
from ..net.buffers import FREE_BYTES
from ..rendering.prompt import Api
from ..rendering.remote import media_in
from .request import Job

BYTES_PER_TOKEN = 4  # to weigh a request that could not be tokenized
MAX_GUESSED_TOKENS = 8192  # a larger body is mostly images
DEFAULT_COMPLETION_TOKENS = 16
POOLING = ("/embeddings", "/embed", "/rerank", "/score", "/classify", "/pooling")  # ends of paths
WITHOUT_ENGINE = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
Reader = Callable[[Request, int], Awaitable[Body]]


async def by_prefix(gateway: Gateway, request: Request, api: Api, path: str) -> Job:
    is_native = path in native.IDS_IN
    ids_in = native.IDS_IN.get(path, "prompt" if api == "completions" else None)
    job, body, candidates = await _read(gateway, request, partial(read_body, ids_in=ids_in), path)
    # Never kvfold's own key: a pod fetches a prompt's images for whoever it lets in.
    authorization = header(request, b"authorization")
    job.api = api
    job.priority = _priority(header(request, b"x-vllm-priority"), body.fields)
    job.reports_hit = _reports_hit(body.fields)
    if not is_native or "prompt" in body.fields:
        job.rendering = await gateway.renderer.render(
            body, api, candidates, lambda _: authorization
        )
    if is_native and (features := body.fields.get("features")):
        media = media_in(features)
        prompts = [] if media is None else [p._replace(mm=media) for p in job.rendering.prompts]
        job.rendering = job.rendering._replace(prompts=prompts)
    job.reply_tokens = reply_tokens_in(body.fields)
    job.context = context_of(job.rendering.prompts, job.reply_tokens)
    if path == "/v1/completions" and "max_tokens" not in body.fields:
        job.reply_tokens = DEFAULT_COMPLETION_TOKENS
    job.skips_cache = not job.reports_hit and _skips_cache(body.fields, api)
    if candidates.prefillers and not is_native:
        job.may_hand_over = _may_hand_over(job, body.fields)
    if api == "responses":
        job.chosen_id = body.fields.get("request_id")
        job.uses_engine = not body.fields.get("background") or job.streams
        # Its first events precede the prefill. A client in the background needs the id in them.
        job.waits_for_token = len(candidates.targets) > 1 and not body.fields.get("background")
        if isinstance(previous := body.fields.get("previous_response_id"), str):
            home = await gateway.homes.find(previous, authorization)
            job.home = home if home and home.pod in (p.name for p in candidates.pods) else None
    return job


async def by_load(gateway: Gateway, request: Request, read: Reader, path: str) -> Job:
    job, _, _ = await _read(gateway, request, read, path)
    job.uses_engine = path not in WITHOUT_ENGINE
    job.reply_tokens = 0 if path.endswith(POOLING) else None
    return job


async def for_home(gateway: Gateway, request: Request, response_id: str) -> Job:
    """If no pod has that response, any of them will say so."""
    job = Job(uses_engine=False)
    if gateway.fleet.by_model():
        models = await gateway.client_keys.models_for(request.scope)
        job.pods = frozenset(pod for pod in gateway.fleet.pods.values() if pod.model in models)
    await read_bytes(request, gateway.settings.max_body_bytes)  # a body means nothing here
    job.home = await gateway.homes.find(response_id, header(request, b"authorization"))
    return job


async def preflight(gateway: Gateway, request: Request) -> Job:
    """A browser's question, which carries no key. Any pod can answer it."""
    await read_bytes(request, FREE_BYTES)
    return Job(uses_engine=False, is_preflight=True)


def context_of(prompts: Sequence[Prompt], reply_tokens: int | None) -> int:
    """The `max_model_len` that a request needs, or 0 if its tokens are unknown."""
    if not prompts:
        return 0
    return max([len(prompt.tokens) for prompt in prompts]) + (reply_tokens or 1)


def reply_tokens_in(fields: Mapping[str, Any]) -> int | None:
    limit = fields.get("max_completion_tokens") or fields.get("max_tokens")
    limit = limit or fields.get("max_output_tokens")
    return min(limit, 2**31) if type(limit) is int and limit > 0 else None


async def _read(
    gateway: Gateway, request: Request, read: Reader, path: str
) -> tuple[Job, Body, Candidates]:
    """A client whose key the pods would refuse is turned away before its body is read."""
    if gateway.fleet.by_model():
        await gateway.client_keys.admit(request.scope)
    body = await read(request, gateway.settings.max_body_bytes)
    guess = min(len(body.raw) // BYTES_PER_TOKEN, MAX_GUESSED_TOKENS)
    job = Job(body.raw, path=path, guessed_tokens=guess, streams=body.fields.get("stream") is True)
    if path in native.IDS_IN:
        body = native.as_completion(body, path)
    candidates = await gateway.fleet.serving(body.fields.get("model"))
    job.model = candidates.name
    if gateway.fleet.by_model():
        verdict = await gateway.client_keys.check(request.scope, candidates.pods[0].model)
        job.pods, job.refusing, job.is_key_checked = verdict.only, verdict.refusing, True
    return job, body, candidates


def _priority(in_header: str | None, fields: Mapping[str, Any]) -> int:
    """As in vLLM, the header overrules the body. Refusing a bad one is left to the pod."""
    for value in (in_header, fields.get("priority")):
        if value is not None:
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                return max(-(2**63), min(int(value), 2**63))
    return 0


def _reports_hit(fields: Mapping[str, Any]) -> bool:
    """To score a prompt's tokens the engine computes them all, and a beam search reports no hit."""
    unusual = fields.get("echo") or fields.get("use_beam_search")
    is_kept_apart = fields.get("extra_key") or fields.get("lora_path")  # by SGLang
    return not (unusual or is_kept_apart) and fields.get("prompt_logprobs") is None


def _skips_cache(fields: Mapping[str, Any], api: Api) -> bool:
    """It asks for the prompt's logprobs, as a chat's `echo` does by default."""
    echoed = fields.get("top_logprobs", 0) if api == "chat" else fields.get("logprobs")
    is_asked = fields.get("prompt_logprobs") is not None
    return is_asked or (bool(fields.get("echo")) and echoed is not None)


def _may_hand_over(job: Job, fields: Mapping[str, Any]) -> bool:
    """A hand-over is of one sequence, whose prompt the decode pod need not compute."""
    is_one = len(job.rendering.prompts) < 2 and fields.get("n") in (None, 1)
    is_unread_list = isinstance(fields.get("prompt"), list) and not job.rendering.prompts
    needs_its_pod = fields.get("previous_response_id") or fields.get("background")
    return job.reports_hit and is_one and not (needs_its_pod or is_unread_list)
