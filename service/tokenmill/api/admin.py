"""The routes that export, load, unload and delete models."""

from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tokenmill.api.access import Access
from tokenmill.api.bodies import Handler, JsonRoute
from tokenmill.exports.jobs import Job, Jobs
from tokenmill.json_types import Json
from tokenmill.protocols.fields import JsonObject, Strict, example
from tokenmill.serving.service import Service
from tokenmill.store.folders import NAME
from tokenmill.store.options import ExportOptions, Layout, Precision
from tokenmill.store.pinning import ExportRequest, folder_under

Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$", max_length=250)]


class ExportBody(Strict):
    model_config = example(model="HuggingFaceTB/SmolLM2-135M-Instruct", name="small", load=True)

    model: Line = Field(description="A hub id, or a folder under --checkpoint-root.")
    revision: Line | None = None
    name: Annotated[str, Field(pattern=f"^{NAME}$")] | None = None
    load: bool = False
    precision: Precision | None = None
    layout: Layout | None = None
    opset: int | None = None
    max_context: int | None = None
    guess_length: int | None = None
    config_overrides: JsonObject = Field(default={})


def admin_routes(service: Service, jobs: Jobs, access: Access, checkpoint_root: Path | None) -> APIRouter:
    """The plain functions here block, so FastAPI runs them on threads."""

    class AdminRoute(JsonRoute):
        """Asks for the key before the body is parsed, which a dependency would not."""

        def get_route_handler(self) -> Handler:
            handle = super().get_route_handler()

            async def handle_for_admin(request: Request) -> Response:
                access.require_admin(request.headers)
                return await handle(request)

            return handle_for_admin

    router = APIRouter(prefix="/v1", tags=["Exports and the store"], route_class=AdminRoute)

    @router.post("/exports", status_code=202)
    def start_export(body: ExportBody) -> Job:
        options = ExportOptions(**body.model_dump(include=set(ExportOptions.model_fields)))
        request = ExportRequest(
            body.model, body.revision, options, find_folder=partial(folder_under, checkpoint_root)
        )
        return jobs.submit(request, body.name, body.load)

    @router.get("/exports")
    def list_exports() -> dict[str, list[Job]]:
        return {"data": jobs.all()}

    @router.get("/exports/{id}")
    def get_export(id: str) -> Job:
        return jobs.get(id)

    @router.delete("/exports/{id}")
    def cancel_export(id: str) -> Job:
        return jobs.cancel(id)

    @router.post("/models/{name:path}/load")
    def load_model(name: str) -> Json:
        service.loader.load_once(jobs.store.get(name))
        return {"id": name, "loaded": True}

    @router.post("/models/{name:path}/unload")
    async def unload_model(name: str) -> Json:
        """Answers once the model's running requests have finished. An alias is only taken away."""
        await service.loader.unload(name)
        return {"id": name, "loaded": False}

    @router.delete("/models/{name:path}")
    def delete_model(name: str) -> Json:
        service.loader.delete(jobs.store, name)
        return {"id": name, "object": "model", "deleted": True}

    return router
