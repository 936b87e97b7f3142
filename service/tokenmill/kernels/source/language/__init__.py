"""What Numba lacks: pointers, vectors, and the CPU's dot products. The only code that emits LLVM."""
