from benchmarks import servers
from benchmarks.soak import soak


def test_a_short_soak(exported, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "WORK", tmp_path)
    report = soak(exported(), checkpoint, seconds=8, stretches=2)
    assert set(report.outcomes) == {
        "answered",
        "hung up",
        "400 invalid_request_error",
        "429 rate_limit_error",
    }
    assert len(report.probe_answers) == 1 < report.probe_answers.total()
    assert report.export.startswith("succeeded")
    assert report.left_running == 0
    assert "traceback" not in (tmp_path / "servers.log").read_text()
