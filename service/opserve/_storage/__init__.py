"""Resident tensors and keyed tables in memory: their locks, versions, budget, and the steady views of downloads."""
