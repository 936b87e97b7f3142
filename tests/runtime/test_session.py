import onnx

from tokenmill.runtime.session import INT8_PROBE

PROBE = """<ir_version: 10, opset_import: ["": 21]>
probe (uint8[rows, 2] a) => (int32[rows, 1] y) <int8[2, 1] b = {127, 127}> { y = MatMulInteger(a, b) }"""


def test_the_int8_probe_is_this_graph():
    assert onnx.load(INT8_PROBE) == onnx.parser.parse_model(PROBE)
