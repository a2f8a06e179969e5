"""One request's way through: render, score, choose, relay."""

import asyncio
import logging
import time
from collections.abc import Sequence

import aiohttp
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..config import Settings
from ..indexer import Keeper, PrefixIndex, Prompt
from . import proxy
from .bodies import Body, read_body
from .errors import ApiError
from .fleet import Candidates, Fleet, no_healthy_pod, targets_of
from .pod import Pod
from .policy import Booking, Offer, Policy
from .prompt import Api
from .renderer import Renderer
from .usage import UsageReader

log = logging.getLogger(__name__)

FIRST_RECHECK_S = 0.02
RECHECK_BACKOFF = 1.5  # so a long reply costs only a few lookups
ATTEMPTS = 3  # that reach a pod; few, in case it is the request that brings pods down
BYTES_PER_TOKEN = 4  # to weigh a request that could not be tokenized
MOST_GUESSED_TOKENS = 8192  # a larger body is mostly images


class Gateway:
    """Everything that a running kvfold holds."""

    def __init__(
        self, settings: Settings, session: aiohttp.ClientSession, keeper: Keeper | None = None
    ) -> None:
        index = PrefixIndex(
            settings.medium_weights,
            max_blocks_per_pod=settings.max_blocks_per_pod,
            seed=keeper.seed if keeper else None,
        )
        self.settings = settings
        self.session = session
        self.policy = Policy(index)
        self.renderer = Renderer(settings, session)
        self.fleet = Fleet(index, session, self.renderer.prepare_for, keeper)

    async def forward(self, request: Request, api: Api) -> Response:
        body = await read_body(request, self.settings.max_body_bytes)
        candidates = self.fleet.serving(body.fields.get("model"))
        authorization = request.headers.get("authorization")
        prompts = (await self.renderer.render(body, api, candidates, authorization)).prompts
        return _Forwarded(self, candidates, prompts, body)


class _Forwarded(Response):
    """A response that a pod has yet to make."""

    def __init__(
        self, gateway: Gateway, candidates: Candidates, prompts: Sequence[Prompt], request: Body
    ) -> None:
        super().__init__()
        self._gateway = gateway
        self._candidates = candidates
        self._prompts = prompts
        self._request = request.raw
        self._reports_hit = _reports_hit(request)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await proxy.unless_client_leaves(asyncio.create_task(self._serve(scope, send)), receive)
        except ApiError as error:
            await error.response()(scope, receive, send)

    async def _serve(self, scope: Scope, send: Send) -> None:
        silent: list[Pod] = []
        unreachable: list[Pod] = []
        guess = min(len(self._request) // BYTES_PER_TOKEN, MOST_GUESSED_TOKENS)
        while len(silent) < ATTEMPTS:
            pods = self._usable_pods(unreachable)
            # A silent pod again, if need be: it may only have closed an idle connection.
            owners = targets_of([pod for pod in pods if pod not in silent] or pods)
            quote = self._gateway.policy.quote(owners, self._prompts, guess)
            offer, booking = self._gateway.policy.book(quote)
            pod = owners[offer.target]
            try:
                await self._relay(pod, offer, booking, scope, send)
                return
            except proxy.Unreachable as error:
                pod.eject(str(error))
                unreachable.append(pod)
            except proxy.NoReply:
                silent.append(pod)
        raise ApiError(502, f"no reply in {ATTEMPTS} attempts; the last was to {silent[-1].name}")

    def _usable_pods(self, unreachable: list[Pod]) -> list[Pod]:
        current = filter(self._gateway.fleet.is_current, self._candidates.pods)
        pods = [pod for pod in current if pod.healthy and pod.config.url and pod not in unreachable]
        if not pods:
            raise no_healthy_pod()
        return pods

    async def _relay(
        self, pod: Pod, offer: Offer, booking: Booking, scope: Scope, send: Send
    ) -> None:
        policy, audit, reply = self._gateway.policy, pod.audits[offer.target.dp_rank], UsageReader()
        predicted = offer.hit_tokens if self._reports_hit and len(self._prompts) == 1 else None
        case = audit.open(self._request, self._prompts, booking.quote.prompt_tokens, predicted)

        def on_chunk(status: int, chunk: bytes) -> None:
            policy.first_byte(booking)
            reply.feed(status, chunk)

        following = asyncio.create_task(_follow_prefill(policy, booking))
        try:
            await proxy.relay(
                self._gateway.session,
                pod.config.url or "",
                scope,
                self._request,
                send,
                dp_rank=offer.target.dp_rank if len(pod.targets) > 1 else None,
                reply_headers={
                    "x-kvfold-pod": pod.name,
                    "x-kvfold-hit-tokens": str(offer.hit_tokens),
                },
                on_chunk=on_chunk,
            )
            reply.end()
        except proxy.BrokenReply as error:
            log.warning("pod %s: a reply broke off (%s)", pod.name, error)
        finally:
            following.cancel()
            policy.finish(booking)
            audit.close(case, reply.usage(), time.monotonic())


def _reports_hit(request: Body) -> bool:
    """To score a prompt's tokens the engine computes them all, and a beam search reports no hit."""
    unusual = request.fields.get("echo") or request.fields.get("use_beam_search")
    return not unusual and request.fields.get("prompt_logprobs") is None


async def _follow_prefill(policy: Policy, booking: Booking) -> None:
    pause = FIRST_RECHECK_S
    while booking.backlog_tokens:
        await asyncio.sleep(pause)
        policy.recheck(booking)
        pause *= RECHECK_BACKOFF
