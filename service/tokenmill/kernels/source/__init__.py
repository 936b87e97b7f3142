"""What Numba compiles. Only the compiler's process imports it, so a server never loads Numba.

The results are the same bits on every CPU and for every split into tasks. Integer sums are exact in any
order. A float sum has one fixed shape, 64 lanes and then a tree. Nothing is fused or approximated unless
the source says so, and nothing calls the system's math library.
"""
