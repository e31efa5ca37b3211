"""The libraries that opserve is compared with, called peers.

Each module's `calls` returns every way that its library can compute a case. All are tried, and the fastest counts.
"""
