import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests import tiny
from tests.server import COMMAND, Server, tokenmill
from tokenmill.cli.serve import serve
from tokenmill.errors import InvalidRequestError, ModelFolderError
from tokenmill.local import LocalModel


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "serve", "--help"], capture_output=True, text=True
    )
    assert "TOKENMILL_MAX_BATCH" in result.stdout
    assert not re.search(r"numpy|pydantic|huggingface", result.stderr)


def test_the_printed_curl_line_works(server):
    line = re.search(r"^Try +(curl .*)", server.log, re.MULTILINE)[1]
    assert '"chat.completion"' in subprocess.run(line, shell=True, capture_output=True, text=True).stdout


def test_a_retrained_checkpoint_is_exported_again_and_verify_tells_them_apart(checkpoint, exported, tmp_path):
    folder, env = (
        shutil.copytree(checkpoint, tmp_path / "mine"),
        {"TOKENMILL_MODELS_DIR": str(tmp_path / "store")},
    )
    shutil.copytree(exported(), tmp_path / "store/earlier")
    assert "store/earlier" in tokenmill("export", folder, env=env, check=True).stdout

    model = tiny.make_model(max_position_embeddings=2048)
    model.model.layers[1].self_attn.v_proj.weight.data *= 2
    tiny.save_checkpoint(folder, model)
    assert "mean KL" in tokenmill("export", folder, env=env, check=True).stdout
    assert re.search(r"earlier .* int8 .*\nmine-int8-", tokenmill("models", env=env).stdout)

    result = tokenmill("verify", exported(), "--against", folder)
    assert (result.returncode, "first diverges in layer 1: its values" in result.stdout) == (1, True)


def test_ctrl_c_during_an_export_leaves_nothing(checkpoint, tmp_path):
    command = [*COMMAND, "export", checkpoint, "--output", tmp_path / "out"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        assert "Starting" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert (process.returncode, list(tmp_path.iterdir())) == (1, [])


def test_ordinary_mistakes_get_one_line(server, checkpoint, exported, tmp_path):
    (tmp_path / "file").touch()
    mistakes = [
        (["serve", "--port", server.url.rpartition(":")[2]], "in use. See --host and --port"),
        (["export", "./model.Q4.gguf"], "GGUF"),
        (["export", "no/such/folder"], "neither a folder"),
        (["export", "some/model"], "Check the network"),
        (["export", "https://huggingface.co/some/model/"], "Cannot get some/model from"),
        (["export", checkpoint, "--output", tmp_path / "file/out"], "Cannot write"),
        (["export", checkpoint, "--output", tmp_path], "already holds something else"),
        (["export", checkpoint, "--opset", 15], "only for the dynamic"),
        (["generate", exported(), "Hi", "--precision", "fp32"], "is int8"),
        (["generate", exported(), "Hi", "--max-context", 9999], "is 2048"),
    ]
    for arguments, words in mistakes:
        result = tokenmill(
            *arguments, env={"HF_HUB_OFFLINE": "1", "TOKENMILL_MODELS_DIR": str(tmp_path / "store")}
        )
        assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (1, 1, True), (
            result.stderr
        )


def test_kubernetes_service_variables_are_not_settings(monkeypatch):
    monkeypatch.setenv("TOKENMILL_PORT", "tcp://10.0.0.7:8000")
    monkeypatch.setenv("TOKENMILL_MAX_BATCH", "3")
    given = serve.make_context("serve", []).params
    assert (given["port"], given["max_batch"]) == (8000, 3)


def test_generate_and_python_and_http_agree(server, exported, tmp_path):
    messages, options = [{"role": "user", "content": "Hello"}], {"seed": 4, "max_tokens": 9}
    expected = server.post("/v1/chat/completions", messages=messages, **options).json()["choices"]
    command = [*COMMAND, "generate", exported(), "-", "--seed", "4", "--max-tokens", "9"]
    printed = subprocess.run(command, input=b"Hello", capture_output=True, check=True).stdout.decode()
    with LocalModel(exported(), draft_model=str(exported(precision="fp32"))) as model:
        assert model.chat(messages, **options)["choices"] == expected
        assert (
            "".join(model.stream(messages, **options)) + "\n"
            == expected[0]["message"]["content"] + "\n"
            == printed
        )
        with pytest.raises(InvalidRequestError, match="top_p"):
            model.complete("Hi", top_p=2)


def test_a_draft_with_another_tokenizer_is_refused_and_a_base_model_cannot_chat(exported, tmp_path):
    checkpoint = tiny.save_checkpoint(tmp_path / "in", tiny.make_model())
    (checkpoint / "chat_template.jinja").unlink()
    tokenizer = checkpoint / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|im_start|>", "<|other|>"))
    base = tiny.export_here(checkpoint, tmp_path / "out", precision="fp32")
    with pytest.raises(ModelFolderError, match="tokenizers differ"):
        LocalModel(exported(), draft_model=str(base))
    with Server(tmp_path, base) as server:
        assert (
            "Use /v1/completions"
            in server.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}]).text
        )
