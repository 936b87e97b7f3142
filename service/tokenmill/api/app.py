"""The application: its routes, and the middleware around them."""

from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from tokenmill.api.access import Access, RequireKey
from tokenmill.api.admin import admin_routes
from tokenmill.api.errors import handle_errors
from tokenmill.api.generation import generation_routes
from tokenmill.api.metrics import Metrics
from tokenmill.api.origins import CheckOrigin
from tokenmill.api.probes import probe_routes
from tokenmill.api.request_log import RequestLog
from tokenmill.api.shedding import ShedLoad
from tokenmill.api.uploads import ReceiveBodies
from tokenmill.exports.jobs import Jobs
from tokenmill.serving.service import Service

_PAGE = Path(__file__).with_name("page")
_PAGE_POLICY = (
    "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
)


def create_app(service: Service, jobs: Jobs, access: Access, checkpoint_root: Path | None = None) -> FastAPI:
    app = FastAPI(title="Tokenmill", version=version("tokenmill"), redoc_url=None)
    service.observer = metrics = Metrics(service, jobs)
    handle_errors(app)
    app.include_router(generation := generation_routes(service))
    app.include_router(admin_routes(service, jobs, access, checkpoint_root))
    app.include_router(probe_routes(service, metrics))
    app.mount("/page", StaticFiles(directory=_PAGE))

    @app.get("/", include_in_schema=False)
    async def playground() -> FileResponse:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    # From the inside out.
    app.add_middleware(ShedLoad, service, generation)
    app.add_middleware(ReceiveBodies)
    app.add_middleware(RequireKey, access)
    if access.cors_origins:
        everything = ["*"]
        app.add_middleware(
            CORSMiddleware, access.cors_origins, allow_methods=everything, allow_headers=everything
        )
    app.add_middleware(CheckOrigin, access)
    app.add_middleware(RequestLog, metrics.statuses)
    return app
