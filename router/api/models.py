"""GET /v1/models, which kvfold answers for the whole fleet, to those whom the pods would answer."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response

from ..auth.client_keys import ClientKeys
from ..auth.cors import Cors
from ..auth.guard import Guard
from ..fleet.fleet import Fleet
from ..net.errors import ApiError
from ..tenants.aliases import Aliases
from ..tenants.tenants import Tenants
from .rest import Json, part

PATH = "/v1/models"
_DEFAULTS = {"object": "model", "created": 0, "owned_by": "kvfold"}

routes = APIRouter()


class ModelList:
    def __init__(
        self,
        fleet: Fleet,
        keys: ClientKeys,
        guard: Guard,
        cors: Cors,
        tenants: Tenants,
        aliases: Aliases,
    ) -> None:
        self._tenants, self._aliases = tenants, aliases
        self._fleet, self._keys, self._guard, self._cors = fleet, keys, guard, cors

    async def answer(self, request: Request, model: str = "") -> Response:
        try:
            response = Json(await self._page(request, model))
        except ApiError as error:
            return await self._cors.refusal(error, request.scope)
        response.raw_headers += await self._cors.headers_for(request.scope)
        return response

    async def _page(self, request: Request, model: str) -> Any:
        bases = tenant = None
        if not self._guard.has_admin_key(request):
            tenant = self._tenants.identify(request.scope["headers"])
            if not tenant and self._keys.are_needed():
                bases = await self._keys.models_for(request.scope)
        cards = {k: _DEFAULTS | card.model_dump() for k, card in self._fleet.models(bases).items()}
        cards = self._aliases.listed_with(cards, tenant)
        if model and model not in cards:
            raise ApiError(404, f"no pod serves the model {model[:200]!r}", "model_not_found")
        return cards[model] if model else {"object": "list", "data": list(cards.values())}


@routes.get(PATH)
async def models(request: Request, listing: Annotated[ModelList, part("models")]) -> Response:
    """The models and adapters of all pods that take traffic, and their aliases."""
    return await listing.answer(request)


@routes.get(PATH + "/{model:path}")
async def model(
    request: Request, model: str, listing: Annotated[ModelList, part("models")]
) -> Response:
    """One model or adapter of that list."""
    return await listing.answer(request, model)
