"""What a running kvfold holds, and how it makes a job of each kind of request."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from starlette.requests import Request

from ..config import ConfigError, Settings
from ..indexer import PrefixIndex
from ..indexer.keeper import Keeper
from ..indexer.recorder import Recorder
from .bodies import Body, header, read_body, read_bytes
from .dispatcher import Dispatcher
from .fleet import Fleet
from .homes import Homes
from .job import Job
from .monitor import Monitor
from .policy import Policy
from .rendering.prompt import Api
from .rendering.renderer import Renderer
from .upstream import Pool

log = logging.getLogger(__name__)

BYTES_PER_TOKEN = 4  # to weigh a request that could not be tokenized
MOST_GUESSED_TOKENS = 8192  # a larger body is mostly images
RELOADED = ("pods", "pod_api_key", "medium_weights")
Reader = Callable[[Request, int], Awaitable[Body]]


class Gateway:
    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        keeper: Keeper | None = None,
        recorder: Recorder | None = None,
        index: PrefixIndex | None = None,
    ) -> None:
        self.settings = settings
        self.pool = pool
        self.index = index or PrefixIndex(
            settings.medium_weights,
            max_blocks_per_pod=settings.max_blocks_per_pod,
            seed=keeper.seed if keeper else None,
        )
        self.policy = Policy(
            self.index, max_hold_s=settings.max_hold_s, max_held=settings.max_held_requests
        )
        self.dispatcher = Dispatcher(self.policy)
        self.renderer = Renderer(settings, pool)
        self.monitor = Monitor(recorder, logs_requests=settings.log_requests)
        self.fleet = Fleet(
            self.index, self.policy, pool, self.renderer.prepare_for, keeper, recorder
        )
        self.fleet.api_key = settings.pod_api_key
        self.homes = Homes(self.fleet.pods, pool)
        self.parts: dict[str, Callable[[], Any]] = {}  # the status of those in cluster/ that run

    def describe(self) -> dict[str, Any]:
        """The reply to GET /kv/v1/status."""
        recorder = self.monitor.recorder
        return {
            "held": len(self.policy.held),
            "rendering": self.renderer.describe(),
            "recording": recorder.describe() if recorder else None,
            **{name: describe() for name, describe in self.parts.items()},
        }

    def not_started(self) -> str | None:
        """What it is still waiting for, short of a healthy pod."""
        if "kubernetes" in self.parts and not (status := self.parts["kubernetes"]())["lists"]:
            return str(status["problem"])
        return self.renderer.not_ready()

    def history(self) -> dict[str, Any]:
        return self.monitor.activity.history(time.time())

    def check_may_change(self) -> None:
        """Raises `ApiError` if its pods are not to be added, removed or sent requests."""

    async def job_by_prefix(self, request: Request, api: Api) -> Job:
        ids_in = "prompt" if api == "completions" else None
        body = await read_body(request, self.settings.max_body_bytes, ids_in)
        job = _job(body)
        candidates = await self.fleet.serving(body.fields.get("model"))
        # Never kvfold's own key: a pod fetches a prompt's images for whoever it lets in.
        authorization = header(request, b"authorization")
        job.model, job.api = candidates.name, api
        job.priority = _priority(header(request, b"x-vllm-priority"), body.fields)
        job.reports_hit = _reports_hit(body.fields)
        job.rendering = await self.renderer.render(body, api, candidates, authorization)
        job.skips_cache = not job.reports_hit and _skips_cache(body.fields, api)
        if candidates.prefillers:
            job.may_hand_over = _may_hand_over(job, body.fields)
        if api == "responses":
            job.chosen_id = body.fields.get("request_id")
            if isinstance(previous := body.fields.get("previous_response_id"), str):
                home = await self.homes.find(previous, authorization)
                job.home = home if home and home.pod in (p.name for p in candidates.pods) else None
        return job

    async def job_by_load(self, request: Request, read: Reader) -> Job:
        body = await read(request, self.settings.max_body_bytes)
        job = _job(body)
        job.model = (await self.fleet.serving(body.fields.get("model"))).name
        return job

    async def job_for_home(self, request: Request, response_id: str) -> Job:
        """If no pod has that response, any of them will say so."""
        await read_bytes(request, self.settings.max_body_bytes)  # a body means nothing here
        home = await self.homes.find(response_id, header(request, b"authorization"))
        return Job(home=home)

    async def reload(self, settings: Settings) -> None:
        """Take over what is in `RELOADED`. Pods that were posted stay."""
        old = self.settings
        if old.pods and "pods" not in settings.model_fields_set:  # as when it is half written
            raise ConfigError("the settings have no `pods`; to remove them all, write `pods: []`")
        self.settings = old.model_copy(update={key: getattr(settings, key) for key in RELOADED})
        self.index.set_weights(settings.medium_weights)
        self.fleet.api_key = settings.pod_api_key
        await self.fleet.replace([pod.name for pod in old.pods], settings.pods)
        for key, value in settings:
            if value != getattr(self.settings, key):
                log.warning("a new `%s` takes effect only after a restart", key)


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
