"""The part of onnxscript's optimizer that a traced decoder needs. The whole takes several times as long."""

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules import common as rules

_RULES = (
    rules.mul_by_1_rule,
    rules.div_by_1_rule,
    rules.no_op_expand_rule,
    rules.collapse_slice_rule,
    rules.transpose_transpose_rule,
)


def simplify(model: ir.Model) -> None:
    passes.ClearMetadataAndDocStringPass()(model)  # Stack traces, with the paths of this machine.
    passes.InlinePass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    pattern.RewriteRuleSet(_RULES).apply_to_model(model)
    for tidy in (passes.RemoveUnusedNodesPass, passes.OutputFixPass, passes.NameFixPass):
        tidy()(model)
