"""Scripts for people who work on opserve."""
