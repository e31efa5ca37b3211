"""The resident tensors and keyed tables, with their locks, transactions, group commit and copies on devices.

`disk` makes them durable in the data folder, and `formats` parses and writes files and request documents.
"""
