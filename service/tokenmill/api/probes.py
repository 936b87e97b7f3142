"""Routes for machines: liveness, readiness and metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from tokenmill.api.metrics import ServiceCollector
from tokenmill.serving.service import Service


def probe_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Operations"])
    registry = CollectorRegistry()
    registry.register(ServiceCollector(service))
    ProcessCollector(registry=registry)

    @router.get("/health")
    async def health() -> Response:
        return JSONResponse({"alive": service.alive}, 200 if service.alive else 503)

    @router.get("/ready")
    async def ready() -> Response:
        return JSONResponse({"ready": service.ready}, 200 if service.ready else 503)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return router
