"""Our side of the Ray deployment, with a stand-in for `ray.serve` that only records what it is given.

The replica, its model and its app are real, and answer over HTTP. Nothing here shows that Ray accepts these
options, calls these hooks, routes by session or fails over: benchmarks/ray_failover.py does, on a real Ray.
"""

import asyncio
import runpy
import sys
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
from pydantic import ValidationError

from tokenmill.api.server import HttpServer


def deployment(replica, **options):
    return SimpleNamespace(bind=lambda *given: SimpleNamespace(replica=replica, given=given, **options))


@pytest.fixture
def build(monkeypatch):
    serve = SimpleNamespace(deployment=deployment, ingress=lambda: lambda replica: replica)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(serve=serve))
    monkeypatch.setitem(sys.modules, "ray.serve.config", SimpleNamespace(RequestRouterConfig=dict))
    module = runpy.run_module("tokenmill.ray_serve")
    return lambda **arguments: module["application"](module["Arguments"](**arguments))


def test_arguments_become_the_deployments_options(build):
    bound = build(model="a/b", replicas="3", threads="4", settings={"max_batch": 8, "max_queue": 2})
    assert (bound.num_replicas, bound.ray_actor_options) == (3, {"num_cpus": 4})
    assert bound.max_ongoing_requests > 8 + 2
    for wrong in ({"replica": 3}, {"settings": {"max_bach": 8}}):
        with pytest.raises(ValidationError):
            build(model="a/b", **wrong)


def test_a_replica_serves_and_guards_its_routes(build, exported, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_API_KEY", "one,two")
    monkeypatch.setenv("TOKENMILL_CORS_ORIGIN", "https://app.example")
    bound = build(model=str(exported()), threads=1, models_dir=tmp_path)
    replica = bound.replica.__new__(bound.replica)
    asyncio.run(replica.__init__(*bound.given))
    with (
        closing(replica._service),
        HttpServer(replica.__serve_build_asgi_app__(), "127.0.0.1", 0) as server,
        httpx.Client(base_url=server.url, headers={"x-api-key": "two"}, timeout=60, trust_env=False) as http,
    ):
        replica.check_health()
        body = {"prompt": "Once", "max_tokens": 3, "ignore_eos": True}
        reply = http.post("/v1/completions", json=body, headers={"host": "ray-head:8000"})
        assert reply.json()["usage"]["completion_tokens"] == 3
        asked = [
            {"x-api-key": "three"},
            {"origin": "https://evil.example"},
            {"origin": "https://app.example"},
        ]
        assert [http.get("/v1/models", headers=headers).status_code for headers in asked] == [401, 403, 200]
        assert http.get("/v1/exports").status_code == 403
    with pytest.raises(RuntimeError, match="engine has stopped"):
        replica.check_health()
