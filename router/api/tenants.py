"""GET /kv/v1/tenants."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Response

from ..telemetry.metrics import RequestMetrics
from ..tenants.quotas import Quotas
from ..tenants.tenants import Tenants
from .rest import GUARDED, Json, part

routes = APIRouter(prefix="/kv/v1", dependencies=GUARDED)


@routes.get("/tenants")
async def tenants(
    known: Annotated[Tenants, part("tenants")],
    quotas: Annotated[Quotas, part("quotas")],
    metrics: Annotated[RequestMetrics, part("metrics")],
) -> Response:
    """Each tenant's settings, without its keys, and its use of this gateway since the start."""
    listed = [
        {
            "name": name,
            **tenant.config.model_dump(exclude={"keys"}),
            "in_flight": len(quotas.accounts[name].open),
            **msgspec.structs.asdict(metrics.usage.totals[name]),
        }
        for name, tenant in known.by_name.items()
    ]
    return Json({"tenants": listed})
