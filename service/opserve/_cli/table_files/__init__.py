"""Loads a table from a file, and saves one to a file. Only `loading`, `saving` and `rows` do without PyArrow."""
