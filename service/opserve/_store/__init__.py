"""Resident tensors in memory: their locks, versions, budget, and the steady views that downloads read."""
