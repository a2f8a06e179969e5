"""Reading a request: the check of its key, its body, its token ids, and what routing needs."""

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.requests import Request

from ...config import Settings
from ...indexer import Prompt
from ..auth.client_keys import ClientKeys
from ..engines import native
from ..engines.models import ModelInfo
from ..fleet.interface import FleetView
from ..fleet.response_owners import Owners
from ..net.bodies import Body, header, is_true, read_body, read_bytes, read_form
from ..net.buffers import UNCOUNTED_BYTES
from ..net.errors import ApiError
from ..rendering.prompt import Api
from ..rendering.remote import media_in
from ..rendering.renderer import Renderer
from ..routing.messages import RouteRequest
from ..telemetry.telemetry import MAX_TEXT
from ..tenants import priority
from .admission import Admission
from .editing import Editor
from .transport import Accepted, ProxiedRequest

BYTES_PER_TOKEN = 4  # to weigh a request that could not be tokenized
MAX_GUESSED_TOKENS = 8192  # a larger body is mostly images
DEFAULT_COMPLETION_TOKENS = 16
MAX_CHOICES = 16_384  # vLLM refuses a larger `n`
POOLING = ("/embeddings", "/embed", "/rerank", "/score", "/classify", "/pooling")  # ends of paths
WITHOUT_ENGINE = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
OF_UNKNOWN_LENGTH = ("multimodal", "previous_response", "too_large", "unsupported")
# Without any of these, a request uses the cache as usual.
CACHE_OPTIONS = frozenset({"echo", "extra_key", "lora_path", "prompt_logprobs", "use_beam_search"})


class Intake:
    """Turns an HTTP request into a `RouteRequest`."""

    def __init__(
        self,
        settings: Settings,
        fleet: FleetView,
        keys: ClientKeys,
        admission: Admission,
        editor: Editor,
        renderer: Renderer,
        owners: Owners,
    ) -> None:
        self._fleet, self._keys, self._renderer, self._owners = fleet, keys, renderer, owners
        self._admission, self._editor = admission, editor
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._max_bytes = settings.max_body_bytes

    async def read(self, http: Request, accepted: Accepted, request: ProxiedRequest) -> None:
        """Fill in `request`. A client whose key is wrong gets no further than that."""
        routing, (kind, path, api, _) = request.routing, accepted
        tenant = self._admission.identify(request, is_preflight=kind == "preflight")
        if kind in ("preflight", "stored_response"):
            return await self._read_without_model(http, accepted, request)
        if not tenant and self._keys.are_needed():
            await self._keys.admit(http.scope)
        ids_in = native.IDS_IN.get(path, "prompt" if api == "completions" else None)
        if kind == "form":
            body = await read_form(http, self._max_bytes)
        else:
            body = await read_body(http, self._max_bytes, ids_in)
        request.take_body(body.raw)
        routing.path, stream = path, body.fields.get("stream") or False
        routing.streams = stream if type(stream) is bool else is_true(stream)
        routing.guessed_tokens = min(len(body.raw) // BYTES_PER_TOKEN, MAX_GUESSED_TOKENS)
        request.in_background = api == "responses" and is_true(body.fields.get("background"))
        request.decision.requested_model = _requested_model(body.fields, path)
        if tenant:
            await self._admission.check_body(request, tenant, body.fields)
        if request.counts_usage or tenant or self._editor.has_aliases():
            try:
                body = await self._editor.edit(body, accepted, request)
            except RecursionError:
                raise ApiError(400, "the body is nested too deeply") from None
            request.body = body.raw
        if path in native.IDS_IN:
            body = native.as_completion(body, path)
        model = await self._fleet.resolve(body.fields.get("model"))
        routing.model, request.decision.model = model.name, model.base
        request.decision.adapter = model.lora_name
        if tenant:
            await self._admission.confine(request, tenant, model, body.fields)
        elif self._keys.are_needed():
            verdict = await self._keys.check(http.scope, model.base)
            routing.only_pods, request.is_key_checked = verdict.only, True
            if verdict.refusing is not None:
                request.refusing_pods = verdict.refusing
                routing.refusing_pods = frozenset(verdict.refusing)
        if api:
            await self._read_prompt(http, body, api, model, request)
        else:
            routing.uses_engine = path not in WITHOUT_ENGINE
            routing.reply_tokens = 0 if path.endswith(POOLING) else None
        if tenant:
            await self._admission.reserve(request, tenant)
        return None

    async def _read_without_model(
        self, http: Request, accepted: Accepted, request: ProxiedRequest
    ) -> None:
        """Any pod can answer a browser's preflight, or say that a response is unknown."""
        routing, request.is_preflight = request.routing, accepted.kind == "preflight"
        routing.uses_engine = False
        request.take_body(b"")  # a body means nothing here
        if request.tenant:
            await self._admission.check_response(request.tenant, accepted.response_id)
        elif self._keys.are_needed() and not request.is_preflight:
            routing.only_pods = await self._keys.pods_for(http.scope)
        await read_bytes(http, UNCOUNTED_BYTES if request.is_preflight else self._max_bytes)
        if not request.is_preflight:
            routing.owner = await self._owners.find(accepted.response_id, request.authorization_for)

    async def _read_prompt(
        self, http: Request, body: Body, api: Api, model: ModelInfo, request: ProxiedRequest
    ) -> None:
        routing, fields = request.routing, body.fields
        is_native = routing.path in native.IDS_IN
        key = request.authorization_for  # a pod fetches a prompt's images for whoever it lets in
        if request.trace:
            request.trace.enter("render")
        if not is_native or "prompt" in fields:
            request.rendering = await self._renderer.render(body, api, model, key)
        if request.trace:
            request.trace.end_rendering(request.rendering.source)
        prompts, error = request.rendering.prompts, request.rendering.error
        routing.conversation = request.rendering.conversation
        if is_native and (features := fields.get("features")):
            media = media_in(features)
            prompts = [] if media is None else [prompt._replace(mm=media) for prompt in prompts]
        routing.api, routing.prompts = api, prompts
        routing.may_be_longer = error is not None and error.reason in OF_UNKNOWN_LENGTH
        in_header = header(http.scope, priority.HEADER)
        if in_header is not None or "priority" in fields:
            routing.priority = priority.priority_of(in_header, fields)
        if request.tenant:
            routing.priority = max(routing.priority, request.tenant.config.min_priority)
            routing.choices = _choices_in(fields)
        routing.reports_hit = CACHE_OPTIONS.isdisjoint(fields) or _reports_hit(fields)
        routing.skips_cache = not routing.reports_hit and _skips_cache(fields, api)
        routing.may_pull = len(prompts) == 1 and not is_native
        routing.reply_tokens = reply_tokens_in(fields, api)
        routing.context = context_of(prompts, routing.reply_tokens)
        if routing.path == "/v1/completions" and "max_tokens" not in fields:
            routing.reply_tokens = DEFAULT_COMPLETION_TOKENS
        # Prefill pods are chosen regardless of `only_pods`, and one of them may ignore the salt.
        is_confined = request.tenant and routing.only_pods is not None
        if model.has_prefill_pods and not (is_native or is_confined):
            request.may_disaggregate = _may_disaggregate(routing, fields)
        if api == "responses":
            request.response_id = None if request.tenant else fields.get("request_id")
            routing.uses_engine = not request.in_background or routing.streams
            # Its first events precede the prefill. A client in the background needs the id in them.
            request.waits_for_token = model.engines > 1 and not request.in_background
            if isinstance(previous := fields.get("previous_response_id"), str):
                routing.owner = await self._owners.find(previous, key, model.name)


def context_of(prompts: Sequence[Prompt], reply_tokens: int | None) -> int:
    """The `max_model_len` that a request needs, or 0 if its tokens are unknown."""
    longest = 0
    for prompt in prompts:
        longest = max(longest, len(prompt.tokens))
    return longest + (reply_tokens or 1) if prompts else 0


def reply_tokens_in(fields: Mapping[str, Any], api: Api | None) -> int | None:
    """The limit on the reply's length. A pod ignores the other APIs' names for it."""
    limit = fields.get("max_output_tokens" if api == "responses" else "max_tokens")
    if api == "chat":
        limit = fields.get("max_completion_tokens") or limit
    return min(limit, 2**31) if type(limit) is int and limit > 0 else None


def _choices_in(fields: Mapping[str, Any]) -> int:
    """`n`, which a pod also takes as "4" or 4.0."""
    try:
        return max(1, min(int(float(fields.get("n") or 1)), MAX_CHOICES))
    except (TypeError, ValueError, OverflowError):
        return 1


def _requested_model(fields: Mapping[str, Any], path: str) -> str | None:
    """The name that routes the request. JSON can hold half a surrogate pair; UTF-8 cannot."""
    name = native.model_in(fields) if path in native.IDS_IN else fields.get("model")
    if not isinstance(name, str):
        return None
    name = name[:MAX_TEXT]
    return name if name.isascii() else name.encode(errors="replace").decode()


def _reports_hit(fields: Mapping[str, Any]) -> bool:
    """Whether `cached_tokens` will be its hit, which it is not with logprobs or a beam search."""
    unusual = fields.get("echo") or fields.get("use_beam_search")
    is_kept_apart = fields.get("extra_key") or fields.get("lora_path")  # by SGLang
    return not (unusual or is_kept_apart) and fields.get("prompt_logprobs") is None


def _skips_cache(fields: Mapping[str, Any], api: Api) -> bool:
    """Whether it asks for the prompt's logprobs, as a chat's `echo` does by default."""
    echoed = fields.get("top_logprobs", 0) if api == "chat" else fields.get("logprobs")
    is_asked = fields.get("prompt_logprobs") is not None
    return is_asked or (bool(fields.get("echo")) and echoed is not None)


def _may_disaggregate(request: RouteRequest, fields: Mapping[str, Any]) -> bool:
    """Only one sequence can be transferred, and the decode pod must not need its prompt."""
    is_one = len(request.prompts) < 2 and fields.get("n") in (None, 1)
    is_unread_list = isinstance(fields.get("prompt"), list) and not request.prompts
    needs_its_pod = fields.get("previous_response_id") or fields.get("background")
    return request.reports_hit and is_one and not (needs_its_pod or is_unread_list)
