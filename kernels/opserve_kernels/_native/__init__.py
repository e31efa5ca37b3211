"""The `native` back end: GIL-free Numba loops, split across a thread pool. `kernels.py` lists them by op."""
