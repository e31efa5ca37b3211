"""Keyed tables on many shards: a front splits each request and merges the answers. Only `membership` knows of Ray."""
