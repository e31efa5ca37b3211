"""The `native` back end: Numba loops that run on a thread pool, without the GIL. `kernels.py` lists them by op."""
