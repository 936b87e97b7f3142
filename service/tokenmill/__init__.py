"""An LLM inference server on ONNX Runtime."""
