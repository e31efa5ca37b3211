"""The `native` back end: Numba loops that run on a thread pool, without the GIL. `kernels.py` lists them by op.

These terms are used throughout:

- A *loop* is a compiled function that handles a range of the work, so that `parallel_for` can split it across threads.
- A *step* is a small compiled function that is inlined into a loop, such as the addition of two elements.
- A *stored* element is a value as a loop sees it in memory. FP16 and BF16 are stored as their bits, and BOOL as a byte.
- A *fold* defines a reduction: its accumulator (the *state*), and how elements are merged into that.
- A *run* is a contiguous slice of elements, and a *strip* is a short piece of a run.

Two idioms recur. `-(-a // b)` divides and rounds up. Inside loops, booleans are often combined with `&`, `|` and `+`
instead of `and`, `or` and `if`, because a branch would prevent vectorisation or be mispredicted.
"""
