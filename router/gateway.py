"""One request's way through: render, score, choose, relay."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

import aiohttp
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..config import Settings
from ..indexer import PrefixIndex, Prompt
from . import proxy
from .bodies import read_json
from .errors import ApiError
from .fleet import Candidates, Fleet, no_healthy_pod, targets_of
from .pod import Pod
from .policy import Policy
from .prompt import Api, RenderError
from .renderer import Renderer

log = logging.getLogger(__name__)

ATTEMPTS = 3  # few, in case it is the request that brings pods down
BYTES_PER_TOKEN = 4  # to weigh a request that could not be tokenized
MOST_GUESSED_TOKENS = 8192  # a larger body is mostly images


class Gateway:
    """Everything that a running kvfold holds."""

    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        index = PrefixIndex(settings.medium_weights)
        self.settings = settings
        self.session = session
        self.policy = Policy(index)
        self.renderer = Renderer(settings, session)
        self.fleet = Fleet(index, session, self.renderer.prepare_for)
        self._unrendered: Counter[str] = Counter()

    async def forward(self, request: Request, api: Api) -> Response:
        raw, body = await read_json(request, self.settings.max_body_bytes)
        candidates = self.fleet.serving(body.get("model"))
        authorization = request.headers.get("authorization")
        try:
            prompts = await self.renderer.prompts(body, len(raw), api, candidates, authorization)
        except RenderError as error:
            prompts = []
            self._unrendered[error.reason] += 1
            if (count := self._unrendered[error.reason]).bit_count() == 1:  # the 1st, 2nd, 4th...
                log.warning("a request was routed by load alone: %s (%d so far)", error, count)
        return _Forwarded(self, candidates, prompts, raw)


class _Forwarded(Response):
    """A response that a pod has yet to make."""

    def __init__(
        self, gateway: Gateway, candidates: Candidates, prompts: Sequence[Prompt], request: bytes
    ) -> None:
        super().__init__()
        self._gateway = gateway
        self._candidates = candidates
        self._prompts = prompts
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await proxy.unless_client_leaves(asyncio.create_task(self._serve(scope, send)), receive)
        except ApiError as error:
            await error.response()(scope, receive, send)

    async def _serve(self, scope: Scope, send: Send) -> None:
        failed: list[Pod] = []
        for _ in range(ATTEMPTS):
            pods = [
                pod
                for pod in self._candidates.pods
                if pod.healthy and pod.config.url and self._gateway.fleet.is_current(pod)
            ]
            if not pods:
                raise no_healthy_pod()
            # The same pod again, if need be: it may only have closed an idle connection.
            silent = await self._try(
                [pod for pod in pods if pod not in failed] or pods, scope, send
            )
            if silent is None:
                return
            failed.append(silent)
        raise ApiError(
            502, f"no reply after {ATTEMPTS} attempts; the last was to {failed[-1].name}"
        )

    async def _try(self, pods: list[Pod], scope: Scope, send: Send) -> Pod | None:
        """Send it to the best of these pods, and return that pod if it sent nothing back."""
        policy, owners = self._gateway.policy, targets_of(pods)
        guess = min(len(self._request) // BYTES_PER_TOKEN, MOST_GUESSED_TOKENS)
        offer, booking = policy.book(policy.quote(owners, self._prompts, guess))
        pod = owners[offer.target]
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
                on_chunk=lambda: policy.first_byte(booking),
            )
        except proxy.NoReply as error:
            if error.unreachable:
                pod.eject(str(error))
            return pod
        except proxy.BrokenReply as error:
            log.warning("pod %s: a reply broke off (%s)", pod.name, error)
        finally:
            policy.finish(booking)
        return None
