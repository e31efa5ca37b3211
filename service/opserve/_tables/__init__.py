"""Keyed tables: their verbs and filters, and the `Tables` interface, which `local` and `cluster` implement."""
