"""Lowers the Mix placeholder, which weighs each token's experts and adds them up."""

import onnx_ir as ir

from tokenmill.exporter.passes.editor import Editor, dimensions, operands


def lower_mixes(model: ir.Model) -> None:
    """As sums of two, since the order inside a reduction depends on the shape and the CPU."""
    editor = Editor(model)
    for mix in editor.placeholders("Mix"):
        results, weights = operands(mix)
        _, choices, width = dimensions(results)
        weighted = editor.op("Mul", results, editor.reshape(weights, -1, choices, 1))
        total, *rest = editor.node("Split", weighted, outputs=choices, axis=1, num_outputs=choices).outputs
        for part in rest:
            total = editor.op("Add", total, part)
        editor.replace(mix.outputs[0], editor.reshape(total, -1, width))
    editor.finish()
