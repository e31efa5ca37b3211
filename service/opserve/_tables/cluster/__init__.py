"""Keyed tables that are spread over shards. Only `membership` uses Ray.

A front is the server that clients call. It splits each request among the shards, and merges their answers.
"""
