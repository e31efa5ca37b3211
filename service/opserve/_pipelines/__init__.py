"""Pipelines: read the definition, link its names to slots, fuse steps, check every known shape, then run."""
