"""GET /v1/models, which kvfold answers for the whole fleet, to those whom the pods would answer."""

from typing import Any

from fastapi import APIRouter, Request, Response

from ..app.gateway import Gateway
from ..auth.guard import has_admin_key
from ..net.errors import ApiError
from .rest import Json, gateway_of

PATH = "/v1/models"

routes = APIRouter()


@routes.get(PATH)
async def models(request: Request) -> Response:
    """The models and adapters of all pods that take traffic."""
    return await answer(gateway_of(request), request)


@routes.get(PATH + "/{model:path}")
async def model(request: Request, model: str) -> Response:
    """One of them."""
    return await answer(gateway_of(request), request, model)


async def answer(gateway: Gateway, request: Request, model: str = "") -> Response:
    try:
        response = Json(await _page(gateway, request, model))
    except ApiError as error:
        return await gateway.refusal(error, request.scope)
    response.raw_headers += await gateway.cors.headers_for(request.scope)
    return response


async def _page(gateway: Gateway, request: Request, model: str) -> Any:
    bases = None
    if gateway.fleet.by_model() and not has_admin_key(gateway, request):
        bases = await gateway.client_keys.models_for(request.scope)
    listing = gateway.fleet.models(bases)
    if not model:
        return listing
    for card in listing["data"]:
        if card["id"] == model:
            return card
    raise ApiError(404, f"no pod serves the model {model[:200]!r}", "model_not_found")
