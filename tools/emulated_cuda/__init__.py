"""Runs the `cuda` back end without a GPU: the kernels' own source is compiled with g++, and run on the CPU.

That shows wrong results, stray addresses and deadlocks. It shows nothing of speed, of races between blocks, or of CuPy.
"""
