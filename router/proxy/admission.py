"""Whether a tenant's request may go on: by its key, its model, its route and its limits."""

from collections.abc import Mapping
from typing import Any

from ..engines import native
from ..engines.models import ModelInfo
from ..fleet.response_owners import Owners
from ..net.errors import ApiError
from ..tenants.aliases import Aliases
from ..tenants.quotas import Limiter, Limits
from ..tenants.salt_support import NEVER_SALTED, WITHOUT_CACHE, SaltSupport
from ..tenants.tenants import Tenant, Tenants
from .transport import ProxiedRequest


class Admission:
    """Its methods raise `ApiError`, and `Intake` calls them in the order in which they stand."""

    def __init__(
        self,
        tenants: Tenants,
        aliases: Aliases,
        quotas: Limiter,
        salts: SaltSupport,
        owners: Owners,
    ) -> None:
        self._tenants, self._aliases, self._quotas = tenants, aliases, quotas
        self._salts, self._owners = salts, owners

    def identify(self, request: ProxiedRequest, *, is_preflight: bool) -> Tenant | None:
        """Note and return the request's tenant. A browser's preflight has no key, and so none."""
        if not self._tenants.by_name:
            return None
        request.changed_headers |= dict.fromkeys(self._tenants.own_headers)
        if not is_preflight and (tenant := self._tenants.identify(request.scope["headers"])):
            request.tenant, request.routing.weight = tenant, tenant.config.weight
            request.routing.tenant = request.decision.tenant = tenant.name
        return request.tenant

    async def check_response(self, tenant: Tenant, response_id: str) -> None:
        """Another tenant's stored response is refused as an unknown one is."""
        if tenant.made(response_id):
            return
        owner = await self._owners.known(response_id)  # for engines that choose the id themselves
        if not (owner and owner.tenant == tenant.name):
            raise ApiError(404, f"there is no response {response_id[:200]!r}", "not_found")

    async def check_body(
        self, request: ProxiedRequest, tenant: Tenant, fields: Mapping[str, Any]
    ) -> None:
        path, config = request.routing.path, tenant.config
        if config.models is not None:
            self._check_models(tenant, fields)
        if path in NEVER_SALTED and not config.allow_unsalted:
            raise _not_private(f"engines take no cache salt on {path}")
        if path == native.VLLM and fields.get("features") and not config.allow_unsalted:
            raise _not_private("engines cache `features` under hashes that the client chooses")
        previous = fields.get("previous_response_id")
        if path == "/v1/responses" and isinstance(previous, str):
            await self.check_response(tenant, previous)
        if config.tokens_per_minute and not request.sees_reply:
            cause = "`tokens_per_minute` needs ext_proc's response_body_mode FULL_DUPLEX_STREAMED"
            raise ApiError(500, cause)
        if config.tokens_per_minute and request.in_background:
            most = fields.get("max_output_tokens")
            if type(most) is not int or most < 1:
                raise ApiError(400, "under a token limit, `background` needs `max_output_tokens`")

    async def confine(
        self, request: ProxiedRequest, tenant: Tenant, model: ModelInfo, fields: Mapping[str, Any]
    ) -> None:
        """Keep the request to the pods that honour its salt.

        A tenant that is at its limits is refused here, before its prompt costs any rendering.
        """
        routing = request.routing
        await self._quotas.check(tenant.name, _limits(tenant), routing.path)
        if tenant.config.allow_unsalted or routing.path in WITHOUT_CACHE:
            return
        releases = await self._salts.releases(model.pods)
        honouring = {
            each for each in set(releases) if each and each.honours_salt(routing.path, fields)
        }
        if not honouring and releases and None not in releases:
            raise _not_private(f"the pods' release ignores this cache salt on {routing.path}")
        if not honouring.issuperset(releases):
            pods = zip(model.pods, releases, strict=True)
            routing.only_pods = frozenset(pod.name for pod, each in pods if each in honouring)

    async def reserve(self, request: ProxiedRequest, tenant: Tenant) -> None:
        routing, limits = request.routing, _limits(tenant)
        tokens = sum(len(prompt.tokens) for prompt in routing.prompts)
        if not tokens and (routing.uses_engine or request.in_background):
            tokens = min(routing.guessed_tokens, limits.tokens_per_minute or 0)
        request.reservation = await self._quotas.reserve(tenant.name, limits, tokens, routing.path)

    def _check_models(self, tenant: Tenant, fields: Mapping[str, Any]) -> None:
        adapters = fields.get("lora_path")  # with which SGLang overrules `model`
        for name in filter(None, adapters if isinstance(adapters, list) else [adapters]):
            if not tenant.may_use(name):
                raise _not_allowed(tenant, name)
        name = fields.get("model")
        if not name:
            raise ApiError(400, "`model` is needed; GET /v1/models lists those that you may use")
        if not (tenant.may_use(name) or self._aliases.models_of(name, tenant)):
            raise _not_allowed(tenant, name)


def _limits(tenant: Tenant) -> Limits:
    return Limits(tenant.config.max_in_flight, tenant.config.tokens_per_minute)


def _not_allowed(tenant: Tenant, model: object) -> ApiError:
    if not isinstance(model, str):
        return ApiError(400, "a model's name must be a string")
    said = f"tenant {tenant.name!r} may not use the model {model[:200]!r}"
    return ApiError(403, said, "model_not_allowed")


def _not_private(cause: str) -> ApiError:
    said = f"{cause}, so it cannot be kept private; see the tenant's setting `allow_unsalted`"
    return ApiError(403, said, "cache_not_private")
