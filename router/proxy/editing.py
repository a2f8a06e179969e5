"""What kvfold changes in a request: an alias, a tenant's salt and priority, a stream's usage."""

import asyncio
import secrets
from array import array
from collections.abc import Mapping
from typing import Any

from ..engines import native
from ..engines.stream_usage import asking_for_usage
from ..fleet.interface import FleetView
from ..fleet.response_owners import Owners
from ..net.bodies import INLINE_BYTES, Body, header
from ..net.body_edits import with_fields, with_form_field
from ..net.errors import ApiError
from ..rendering.conversation import conversation_of
from ..tenants import priority
from ..tenants.aliases import Aliases, choose
from ..tenants.media import rename_media
from ..tenants.salt_support import WITHOUT_CACHE
from ..tenants.tenants import Tenant
from .transport import Accepted, ProxiedRequest


class Editor:
    def __init__(self, aliases: Aliases, fleet: FleetView, owners: Owners) -> None:
        self._aliases, self._fleet, self._owners = aliases, fleet, owners

    def has_aliases(self) -> bool:
        return bool(self._aliases.splits)

    async def edit(self, body: Body, accepted: Accepted, request: ProxiedRequest) -> Body:
        """Return the body as the pod will get it, and note the changes to its headers."""
        changes: dict[str, Any] = {}
        if split := self._aliases.models_of(body.fields.get("model"), request.tenant):
            changes["model"] = await self._side_of(split, body, accepted, request)
        if request.counts_usage:  # which cannot be read in a compressed reply
            request.changed_headers[b"accept-encoding"] = None
        if accepted.kind == "form":
            return await self._edit_form(body, changes.get("model"), request)
        reads_usage = request.counts_usage and request.sees_reply
        if reads_usage and (options := asking_for_usage(accepted.path, body.fields)):
            changes["stream_options"], request.hides_usage = options, True
        if request.tenant and accepted.path not in WITHOUT_CACHE:
            changes |= _tenant_fields(request.tenant, body.fields, accepted, request)
        if not (changes or request.tenant):
            return body
        if len(body.raw) <= INLINE_BYTES:
            return edited(body, changes, request.tenant)
        return await asyncio.to_thread(edited, body, changes, request.tenant)

    async def _edit_form(self, body: Body, model: str | None, request: ProxiedRequest) -> Body:
        """A form is not parsed, so a tenant's gets the model that was checked as its last field."""
        if not model and request.tenant and request.tenant.config.models is not None:
            model = body.fields["model"]
        if not model:
            return body
        content_type = header(request.scope, b"content-type") or ""
        return Body(with_form_field(body.raw, content_type, "model", model), {"model": model})

    async def _side_of(
        self, split: Mapping[str, float], body: Body, accepted: Accepted, request: ProxiedRequest
    ) -> str:
        """Return the model of an alias that this request's conversation is with."""
        if len(split) == 1:
            return next(iter(split))
        previous = body.fields.get("previous_response_id") if accepted.api == "responses" else None
        if isinstance(previous, str):
            owner = await self._owners.find(previous, request.authorization_for)
            if owner and owner.model in split:
                return owner.model
            if owner and (there := await self._fleet.served(split, owner.pod)):
                return max(there, key=split.__getitem__)
        weighted = {model: weight for model, weight in split.items() if weight}
        served = {model: weighted[model] for model in await self._fleet.served(weighted)}
        return choose(served or weighted, _conversation(body, accepted) or secrets.token_bytes())


def _conversation(body: Body, accepted: Accepted) -> bytes | None:
    is_native = accepted.path in native.IDS_IN
    fields = (native.as_completion(body, accepted.path) if is_native else body).fields
    ids = prompt if isinstance(prompt := fields.get("prompt"), array | list) else ()
    return conversation_of(fields, ids=ids) if accepted.api else None


def _tenant_fields(
    tenant: Tenant, fields: Mapping[str, Any], accepted: Accepted, request: ProxiedRequest
) -> dict[str, Any]:
    """Return its salt, its priority and a response's id. The priority's header is set too."""
    changes: dict[str, Any] = {"cache_salt": cache_salt_for(tenant, fields)}
    if accepted.api == "responses":
        changes["request_id"] = tenant.new_response_id()
    in_header, least = header(request.scope, priority.HEADER), tenant.config.min_priority
    allowed = max(priority.priority_of(in_header, fields), least)
    if "priority" in fields or least > 0:
        changes["priority"] = allowed
    if in_header is not None or least > 0:  # which is all that /v1/messages reads
        request.changed_headers[priority.HEADER] = b"%d" % allowed
    return changes


def cache_salt_for(tenant: Tenant, fields: Mapping[str, Any]) -> str:
    if not isinstance(own := fields.get("cache_salt"), str | None):
        raise ApiError(400, "`cache_salt` must be a string")
    return tenant.salt(own or None)


def edited(body: Body, changes: dict[str, Any], tenant: Tenant | None) -> Body:
    """Return the body with those changes, and with a tenant's own `uuid` for each of its media."""
    # `uuid` may also be written with escapes, or in UTF-16.
    if tenant and (b"uuid" in body.raw or b"\\u00" in body.raw or b"\0" in body.raw):
        changes |= {name: body.fields[name] for name in rename_media(body.fields, tenant.salt)}
    return Body(with_fields(body.raw, changes), body.fields | changes)
