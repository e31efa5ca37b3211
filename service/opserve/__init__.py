"""The opserve server. Its public surface is the command line and HTTP, so this package exports nothing."""
