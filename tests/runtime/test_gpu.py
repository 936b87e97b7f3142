import pytest

from tests.exporter.test_architectures import TOKENS, kl
from tests.server import Server
from tests.tiny import logits_of
from tokenmill.errors import ModelFolderError
from tokenmill.runtime.layouts import open_runner
from tokenmill.runtime.runner import RunnerConfig, Span
from tokenmill.runtime.session import choose_provider
from tokenmill.store.spec import own_spec

pytestmark = pytest.mark.skipif(
    choose_provider("auto") != "cuda", reason="It needs a GPU and onnxruntime-gpu."
)


@pytest.mark.parametrize("layout", ["packed", "static", "dynamic"])
def test_ragged_rows_and_copied_prefixes(exported, model, layout):
    spec, expected = own_spec(exported(precision="fp16", layout=layout)), logits_of(model, TOKENS)
    runner = open_runner(layout, RunnerConfig(spec.graph, spec.shape, 4, 200, "cuda", exact=False))
    assert kl(expected[:60], runner.run([Span(2, 0, TOKENS[:60], 60)])) < 1e-3
    runner.copy(2, 0, 0, 30)
    found = runner.run([Span(0, 30, TOKENS[30:33], 3), Span(2, 60, TOKENS[60:61], 1)])
    assert kl(expected[[30, 31, 32, 60]], found) < 1e-3


def test_int8_is_refused(exported):
    with pytest.raises(ModelFolderError, match="CUDA cannot run"):
        open_runner("packed", RunnerConfig.of(own_spec(exported(precision="int8")), 1, 64, "cuda"))


def test_a_checkpoint_is_served_in_fp16(checkpoint, tmp_path):
    with Server(tmp_path, checkpoint) as server:
        assert server.complete(ignore_eos=True)["usage"]["completion_tokens"] == 16
        assert server.metric("model_info", provider="cuda", precision="fp16") == 1
