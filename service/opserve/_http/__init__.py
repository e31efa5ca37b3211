"""The HTTP transport: it turns bytes into calls of the data plane, and replies into bytes."""
