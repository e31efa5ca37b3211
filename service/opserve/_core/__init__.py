"""Runs one op or model, or stores one tensor, for a decoded request."""
