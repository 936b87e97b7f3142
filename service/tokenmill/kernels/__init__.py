"""Our own CPU operators, written in Python and compiled by Numba. They know nothing of models or requests."""
