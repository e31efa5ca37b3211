"""Runs one op, search or model, or stores one tensor, for a decoded request."""
