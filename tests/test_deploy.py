"""The files in deploy/, checked by the programs that read them. Each test skips without its program."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from benchmarks.servers import answers
from tests.server import eventually, tokenmill

DEPLOY = Path(__file__).parents[1] / "deploy"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"It needs {program}.")


@contextmanager
def prometheus(server, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    config = (DEPLOY / "monitoring/prometheus.yml").read_text().replace("15s", "200ms")
    (folder / "prometheus.yml").write_text(
        config.replace("tokenmill:8000", server.url.removeprefix("http://"))
    )
    shutil.copy(DEPLOY / "monitoring/alerts.yml", folder)
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags], cwd=folder) as process:
        try:
            eventually(lambda: answers(f"http://{address}/-/ready"))
            yield lambda query: httpx.get(f"http://{address}/api/v1/query", params={"query": query}).json()[
                "data"
            ]["result"]
        finally:
            process.terminate()


@needs("promtool")
def test_alert_rules():
    for command in (["check", "config", "prometheus.yml"], ["test", "rules", "alerts.test.yml"]):
        subprocess.run(["promtool", *command], cwd=DEPLOY / "monitoring", check=True)


@needs("prometheus")
def test_every_query_finds_data_in_a_real_prometheus(server, tmp_path):
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]
    ]
    for path in ("monitoring/alerts.yml", "kubernetes/autoscaling/scaled-object.yaml"):
        queries += re.findall(r"tokenmill:\w+(?:\{[^}]*\})?", (DEPLOY / path).read_text())
    server.complete()
    with prometheus(server, tmp_path) as query:
        eventually(lambda: query("rate(tokenmill:model_steps_total[1m])"))
        assert [text for text in queries if not query(text)] == []


@needs("kustomize")
@pytest.mark.parametrize("overlay", ["base", "autoscaling", "gpu"])
def test_manifests_build_and_use_flags_that_exist(overlay):
    built = subprocess.run(
        ["kustomize", "build", DEPLOY / "kubernetes" / overlay], capture_output=True, check=True
    )
    objects = {found["kind"]: found for found in yaml.safe_load_all(built.stdout)}
    assert objects["Job"]["metadata"]["name"] == objects["ConfigMap"]["data"]["STORE_NAME"]
    for kind in ("Job", "Deployment"):
        command, *arguments = objects[kind]["spec"]["template"]["spec"]["containers"][0]["args"]
        usage = tokenmill(command, "--help").stdout
        assert [flag for flag in arguments if flag.startswith("--") and f"{flag} " not in usage] == []
