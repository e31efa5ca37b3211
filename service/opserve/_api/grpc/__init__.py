"""The gRPC transport: it turns messages into calls of the data plane, and replies into messages."""
