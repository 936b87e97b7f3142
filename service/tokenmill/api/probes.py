"""Routes for machines: liveness, readiness and metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from tokenmill.api.metrics import Metrics
from tokenmill.serving.service import Service


def probe_routes(service: Service, metrics: Metrics) -> APIRouter:
    router = APIRouter(tags=["Operations"])

    @router.get("/health")
    async def health() -> Response:
        """503 once the engine has died or hung."""
        return JSONResponse({"alive": service.lifecycle.alive}, 200 if service.lifecycle.alive else 503)

    @router.get("/ready")
    async def ready() -> Response:
        """503 until a model can answer, and from the start of a shutdown."""
        return JSONResponse({"ready": service.lifecycle.ready}, 200 if service.lifecycle.ready else 503)

    @router.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
