import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tokenmill.runtime.session import INT8_PROBE

PROBE = """<ir_version: 10, opset_import: ["": 21]>
probe (uint8[rows, 2] a) => (int32[rows, 1] y) <int8[2, 1] b = {127, 127}> { y = MatMulInteger(a, b) }"""


def test_the_int8_probe_is_this_graph():
    assert onnx.load(INT8_PROBE) == onnx.parser.parse_model(PROBE)


@pytest.mark.parametrize("kind", ["paged", "format 1", "dynamic"])
def test_a_weights_file_that_is_cut_short_while_it_is_served_harms_nothing(kind, exported, tmp_path):
    folders = {"paged": exported, "dynamic": lambda: exported(precision="fp32", layout="dynamic")}
    source = folders[kind]() if kind in folders else Path(__file__).parents[1] / "store/formats/v1"
    script = """
import os, sys
from tokenmill.local import LocalModel
with LocalModel(sys.argv[1], prefix_cache=False) as model:
    before = model.complete("Once", temperature=0)["choices"]
    os.truncate(sys.argv[1] + "/model.onnx.data", 0)
    assert model.complete("Once", temperature=0)["choices"] == before
"""
    subprocess.run([sys.executable, "-c", script, shutil.copytree(source, tmp_path / "copy")], check=True)
