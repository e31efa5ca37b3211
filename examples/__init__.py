"""Programs that use opserve as its users do. Run one with `python -m examples.NAME`."""
