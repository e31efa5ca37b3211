"""Runs the `cuda` back end without a GPU: the kernels' own source is compiled with g++, and run on the CPU.

This catches wrong results, out-of-bounds accesses and deadlocks. It does not test speed, races between blocks, or CuPy.
"""
