"""The arithmetic of int8 and int4 weights, and which layers need more."""
