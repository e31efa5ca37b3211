"""Keyed tables: their verbs and filters, what the server asks of them, and those that lie in its own store."""
