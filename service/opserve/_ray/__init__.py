"""Runs the shards as Ray actors. Ray places them, notices a death and restarts them, and carries no table's data."""
