"""How each kind of forwarded request becomes a `Job`."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from starlette.requests import Request

from .bodies import Body, header, read_body, read_bytes
from .gateway import Gateway
from .job import Job
from .rendering.prompt import Api

BYTES_PER_TOKEN = 4  # to weigh a request that could not be tokenized
MOST_GUESSED_TOKENS = 8192  # a larger body is mostly images
Reader = Callable[[Request, int], Awaitable[Body]]


async def by_prefix(gateway: Gateway, request: Request, api: Api) -> Job:
    ids_in = "prompt" if api == "completions" else None
    body = await read_body(request, gateway.settings.max_body_bytes, ids_in)
    job = _job(body)
    candidates = await gateway.fleet.serving(body.fields.get("model"))
    # Never kvfold's own key: a pod fetches a prompt's images for whoever it lets in.
    authorization = header(request, b"authorization")
    job.model, job.api = candidates.name, api
    job.priority = _priority(header(request, b"x-vllm-priority"), body.fields)
    job.reports_hit = _reports_hit(body.fields)
    job.rendering = await gateway.renderer.render(body, api, candidates, lambda _: authorization)
    job.skips_cache = not job.reports_hit and _skips_cache(body.fields, api)
    if candidates.prefillers:
        job.may_hand_over = _may_hand_over(job, body.fields)
    if api == "responses":
        job.chosen_id = body.fields.get("request_id")
        if isinstance(previous := body.fields.get("previous_response_id"), str):
            home = await gateway.homes.find(previous, authorization)
            job.home = home if home and home.pod in (p.name for p in candidates.pods) else None
    return job


async def by_load(gateway: Gateway, request: Request, read: Reader) -> Job:
    body = await read(request, gateway.settings.max_body_bytes)
    job = _job(body)
    job.model = (await gateway.fleet.serving(body.fields.get("model"))).name
    return job


async def for_home(gateway: Gateway, request: Request, response_id: str) -> Job:
    """If no pod has that response, any of them will say so."""
    await read_bytes(request, gateway.settings.max_body_bytes)  # a body means nothing here
    home = await gateway.homes.find(response_id, header(request, b"authorization"))
    return Job(home=home)


def _job(body: Body) -> Job:
    guess = min(len(body.raw) // BYTES_PER_TOKEN, MOST_GUESSED_TOKENS)
    return Job(body.raw, guessed_tokens=guess, streams=body.fields.get("stream") is True)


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
