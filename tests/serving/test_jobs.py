import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import psutil
import pytest

from tests.server import Server, eventually


def job(server, id):
    return server.http.get(f"/v1/exports/{id}").json()


def start(server, **body):
    response = server.post("/v1/exports", **body)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def ended(server, id):
    return eventually(lambda: (found := job(server, id))["status"] not in ("queued", "running") and found)


def child_of(server):
    def exporters():
        with suppress(psutil.Error):  # Another child may end meanwhile.
            children = psutil.Process(server.process.pid).children()
            return [child for child in children if "tokenmill.exporter" in " ".join(child.cmdline())]

    return eventually(exporters)[0]


def leftovers(store):
    return [
        path.name
        for path in [*store.glob(".*"), *store.glob(".jobs/*")]
        if path.name != ".jobs" and path.suffix != ".json"
    ]


def test_export_load_unload_delete_and_restart(checkpoint, tmp_path):
    flags = ("--checkpoint-root", checkpoint.parent)
    with Server(tmp_path, *flags) as server, Server(tmp_path, *flags) as sharer:
        assert server.http.get("/ready").status_code == 503
        first = start(server, model=checkpoint.name, name="one", load=True)
        assert start(server, model=checkpoint.name, name="one", load=True) == first
        assert eventually(lambda: child_of(server).nice() == min(19, psutil.Process().nice() + 10))
        second = start(sharer, model=checkpoint.name, name="two")
        assert ended(server, first)["verification"]["overall"]["mean_kl"] < 0.02
        assert ended(sharer, second)["status"] == "succeeded"
        assert (tmp_path / "one/model.onnx").samefile(tmp_path / "two/model.onnx")

        assert server.post("/v1/models/two/load").status_code == 200
        assert [server.complete(model=name)["model"] for name in (None, "two")] == ["one", "two"]
        assert server.http.delete("/v1/models/two").status_code == 409
        with ThreadPoolExecutor() as pool:
            running = pool.submit(server.complete, model="two", max_tokens=2000, ignore_eos=True, n=8)
            eventually(lambda: server.metric("num_requests_running"))
            assert server.post("/v1/models/two/unload").status_code == 200
            assert running.result()["usage"]["completion_tokens"] == 16000
        assert "These are: one" in server.post("/v1/completions", model="two", prompt="Hi").text
        assert server.http.delete("/v1/models/two").status_code == 200
        assert (
            "already holds"
            in ended(server, start(server, model=checkpoint.name, name="one", precision="fp32"))["error"]
        )

    with Server(tmp_path, "one") as server:
        assert job(server, first)["status"] == "succeeded"
        assert server.complete()["model"] == "one"
    assert (leftovers(tmp_path), [path.name for path in tmp_path.glob("[!.]*")]) == ([], ["one"])


@pytest.mark.parametrize("victim", ["cancelled", "job", "server"])
def test_an_interrupted_export_leaves_nothing(checkpoint, exported, tmp_path, victim):
    shutil.copytree(exported(), tmp_path / "old")
    with Server(tmp_path, "old", "--checkpoint-root", checkpoint.parent) as server:
        id = start(server, model=checkpoint.name, precision="fp32")
        child = child_of(server)
        eventually(lambda: job(server, id)["stage"] == "Starting the exporter")
        assert server.complete()["choices"]
        if victim == "server":
            server.process.kill()
        else:
            child.kill() if victim == "job" else server.http.delete(f"/v1/exports/{id}")
            ended(server, id)
        eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    with Server(tmp_path, "old") as server:
        words = {"cancelled": "cancelled", "job": "memory", "server": "server stopped"}[victim]
        assert words in json.dumps(job(server, id))
    assert (leftovers(tmp_path), [path.name for path in tmp_path.glob("[!.]*")]) == ([], ["old"])


def test_names_and_overrides_are_checked(server, checkpoint):
    for name in ("../up", ".hidden", "a/b", "a\n"):
        assert server.post("/v1/exports", model="a/b", name=name).status_code == 400
    assert server.http.delete("/v1/models/..%2Fstore0").status_code == 404
    assert server.post("/v1/exports", model="a/b", config_overrides={"auto_map": {}}).status_code == 400
    assert "neither a folder" in ended(server, start(server, model=str(checkpoint)))["error"]


def test_guards_with_keys_and_a_checkpoint_root(tmp_path, checkpoint):
    with Server(
        tmp_path, "--admin-key", "root", "--api-key", "user", "--checkpoint-root", tmp_path
    ) as server:
        assert [
            server.http.get("/v1/exports", headers={"x-api-key": key}).status_code for key in ("user", "root")
        ] == [401, 200]
        server.http.headers["x-api-key"] = "root"
        (tmp_path / "link").symlink_to(checkpoint)
        assert "neither a folder" in ended(server, start(server, model="./link/"))["error"]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = [
            {"rfilename": name, "size": 10**13}
            for name in ("config.json", "model.safetensors", "tokenizer.json")
        ]
        code = {"gated": "GatedRepo", "missing": "RepoNotFound"}.get(self.path.split("/")[4].split("?")[0])
        broken = "broken" in self.path
        self.send_response(403 if code else 400 if broken else 200)
        self.send_header("X-Error-Code", code or "")
        self.send_header("X-Error-Message", self.headers["authorization"] or "")
        self.end_headers()
        self.wfile.write(json.dumps({"id": "a/huge", "sha": "0" * 40, "siblings": files}).encode())

    def log_message(self, *_):
        pass


def test_what_the_hub_says_becomes_advice_without_the_token(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": "hf_secret"}
        try:
            with Server(tmp_path, env=env) as server:
                advice = {
                    "gated": "Accept its terms",
                    "missing": "Check the spelling",
                    "huge": "GB of memory",
                    "broken": "Cannot get",
                }
                for name, words in advice.items():
                    assert words in ended(server, start(server, model=f"a/{name}"))["error"]
                assert "hf_secret" not in server.log + server.http.get("/v1/exports").text
        finally:
            hub.shutdown()
