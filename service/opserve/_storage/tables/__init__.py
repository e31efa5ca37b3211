"""A keyed table in memory: its columns, the index of its keys, and the way that a write changes them."""
