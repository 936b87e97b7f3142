import json
import shutil
from pathlib import Path

import pytest

from tokenmill.errors import ModelFolderError
from tokenmill.local import LocalModel

FORMATS = Path(__file__).with_name("formats")


def test_a_folder_of_format_version_1_opens():
    """The folder is as the first release wrote it. Never regenerate it."""
    expected = json.loads((FORMATS / "v1.json").read_text())
    with LocalModel(FORMATS / "v1") as model:
        reply = model.chat(expected["messages"], temperature=0, max_tokens=6)
    assert reply["choices"][0]["message"]["content"] == expected["reply"]


def test_a_folder_of_format_version_2_gives_the_bits_that_it_first_gave():
    """Never regenerate this folder either."""
    expected = json.loads((FORMATS / "v2.json").read_text())
    with LocalModel(FORMATS / "v2") as model:
        (choice,) = model.chat(**expected["request"])["choices"]
    assert choice["message"]["content"] == expected["reply"]
    assert [token["logprob"] for token in choice["logprobs"]["content"]] == expected["logprobs"]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_file_is_refused_by_name(exported, tmp_path, damage):
    weights = shutil.copytree(exported(), tmp_path / "copy") / "model.onnx.data"
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(ModelFolderError, match=r"model\.onnx\.data"):
        LocalModel(weights.parent)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "tokenmill.json").write_text('{"format_version": 99}')
    with pytest.raises(ModelFolderError, match="Upgrade"):
        LocalModel(tmp_path)
