"""Wherever the engine fails, every caller hears of it and `close` returns."""

import threading
import time
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from tokenmill.engine import engine
from tokenmill.engine.worker import Worker
from tokenmill.errors import GenerationError, NotReadyError
from tokenmill.local import COMPLETIONS, LocalModel
from tokenmill.serving import engine_client

LONG = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True}


class Panic(BaseException):
    """As Rust libraries raise."""


def closes(local):
    closing = threading.Thread(target=local.close, daemon=True)
    closing.start()
    closing.join(60)
    return not closing.is_alive()


@pytest.mark.parametrize(("method", "kind"), [("add", KeyError), ("step", Panic), ("cancel", KeyError)])
def test_a_bug(exported, monkeypatch, method, kind):
    def fail(*_):
        raise kind

    monkeypatch.setattr(Worker, method, fail)
    local = LocalModel(exported(), max_batch=2)
    futures = [local.submit(COMPLETIONS, LONG | {"n": 8}) for _ in range(20)]
    while method == "cancel" and not local._service.models[0].worker.busy:
        time.sleep(0.01)
    for future in futures[:10]:
        future.cancel()
    for future in futures[10:]:
        assert isinstance(future.exception(60), GenerationError | NotReadyError)
    with pytest.raises(NotReadyError, match="engine has stopped"):
        list(local.stream("Once"))
    assert closes(local)
    with pytest.raises(NotReadyError, match="closed"):
        local.complete("Once")


def test_a_step_that_never_returns(exported, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(Worker, "step", lambda _: over.wait() and 1 / 0)
    monkeypatch.setattr(engine, "HUNG_AFTER", 0.2)
    monkeypatch.setattr(engine_client, "GIVE_UP_AFTER", 0.4)
    local = LocalModel(exported())
    try:
        assert "hung" in str(local.submit(COMPLETIONS, LONG).exception(60))
        assert closes(local)
    finally:
        over.set()


def test_the_engine_sleeps_only_while_no_worker_can_do_anything(monkeypatch):
    happened, totals, script = (
        SimpleQueue(),
        SimpleNamespace(steps=0),
        iter(["prefill", "token", "wait", "end"]),
    )

    def step():
        happened.put(kind := next(script))
        totals.steps += kind == "prefill"
        worker.busy = kind != "end"
        return [kind] if kind in ("token", "end") else []

    worker = SimpleNamespace(busy=True, totals=totals, step=step)
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=time.monotonic, sleep=happened.put))
    running = engine.Engine(deliver=lambda events: None, died=lambda: None)
    running.attach(worker)
    assert [happened.get(timeout=60) for _ in range(5)] == ["prefill", "token", "wait", 0.001, "end"]
    running.stop()
