"""The same app as replicas on Ray Serve: `serve run tokenmill.ray_serve:application model=MODEL`."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict
from ray import serve
from ray.serve.config import RequestRouterConfig

from tokenmill.api.access import Access, split_keys, split_origins
from tokenmill.api.app import create_app
from tokenmill.exports.jobs import Jobs
from tokenmill.serving.service import Service
from tokenmill.serving.settings import Settings
from tokenmill.store.folders import Store
from tokenmill.store.pinning import ExportRequest

# Sends requests with one X-Session-Id to one replica, which holds their prefix.
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    replicas: int = 2
    threads: int = 2  # Also the CPUs that Ray reserves for each replica.
    models_dir: Path | None = None
    settings: Settings = Settings()


class _Replica:
    async def __init__(self, arguments: Arguments) -> None:  # type: ignore[misc]
        self._service = service = Service(replace(arguments.settings, threads=arguments.threads))
        self._store = store = Store.at(arguments.models_dir)
        request = ExportRequest(arguments.model)
        await asyncio.to_thread(
            service.loader.find_and_load, request, store, lambda progress: print(progress.stage)
        )

    def __serve_build_asgi_app__(self) -> Any:
        # There is no admin key, because those routes would change only one replica. Ray's proxy may listen
        # on any address, so the rules are those of a server beyond loopback.
        access = Access(
            host="",
            api_keys=split_keys(os.environ.get("TOKENMILL_API_KEY", "")),
            cors_origins=split_origins(os.environ.get("TOKENMILL_CORS_ORIGIN", "")),
            allowed_hosts=split_keys(os.environ.get("TOKENMILL_ALLOWED_HOST", "")),
        )
        return create_app(self._service, Jobs(self._service.loader, self._store), access)

    def check_health(self) -> None:
        if not self._service.lifecycle.alive:
            raise RuntimeError("The engine has stopped.")


def application(arguments: Arguments) -> Any:
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="tokenmill",
        num_replicas=arguments.replicas,
        # Ray's default of 5 would leave the batch almost empty. Past this, the replica itself says 429.
        max_ongoing_requests=2 * (arguments.settings.max_batch + arguments.settings.max_queue),
        ray_actor_options={"num_cpus": arguments.threads},
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER),
    )
    return deployment.bind(arguments)
