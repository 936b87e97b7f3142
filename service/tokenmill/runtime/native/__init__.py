"""Sessions with our own operators. Only ONNX Runtime's C API can register them."""
