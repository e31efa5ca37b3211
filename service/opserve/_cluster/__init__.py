"""Keyed tables on many shards: a front splits each request and merges the answers. Nothing here knows of Ray."""
