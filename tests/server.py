"""The real command, in its own process."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "tokenmill"]


def patched(*statements):
    """The command, after some Python that may use `api`, `engine`, `serving` and `socket`."""
    start = "import socket, tokenmill.api.app, tokenmill.api.server"
    return [
        sys.executable,
        "-c",
        "\n".join([start, "from tokenmill import api, cli, engine, serving", *statements, "cli.main()"]),
    ]


def tokenmill(*arguments, env=None, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **options)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)
    return result


def events_of(response):
    """The JSON of each server-sent event."""
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


class Server:
    REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

    def __init__(self, store, *arguments, env=None, command=COMMAND):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [*command, "serve", "--port", "0", "--models-dir", str(store), *map(str, arguments)]
        self._has_api_keys = "--api-key" in command or "TOKENMILL_API_KEY" in (env or {})
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))

    def __enter__(self):
        eventually(lambda: "Ready at" in self.log or self.process.poll() is not None, seconds=600)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"Ready at +(\S+)", self.log)[1].replace(
            "0.0.0.0", "127.0.0.1"
        )  # See BEYOND_LOOPBACK.
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.admin_key = found[1] if (found := re.search(r"#admin-key=(\w+)", self.log)) else None
        if self.admin_key and not self._has_api_keys:  # There, it would stand in for the key under test.
            self.http.headers["x-api-key"] = self.admin_key
        return self

    def __exit__(self, *error):
        self.http.close()
        self.process.terminate()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body))

    def complete(self, prompt="Once upon a time", **options):
        response = self.post("/v1/completions", prompt=prompt, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [
            sample for family in families for sample in family.samples if sample.name == f"tokenmill:{name}"
        ]
        assert samples, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_idle(self):
        eventually(lambda: not self.metric("num_requests_running") + self.metric("num_requests_waiting"))
