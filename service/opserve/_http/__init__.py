"""The HTTP layer. It only translates between HTTP and the core."""
