"""Keyed tables: their verbs, their filters, and the requests that make, list, download and drop them."""
