"""Runs exported graphs. The only code that imports onnxruntime."""
