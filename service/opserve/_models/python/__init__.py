"""Models that are Python functions, which run only under --allow-code."""
