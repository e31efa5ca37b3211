"""The gRPC transport: it turns messages into calls of the data plane, and replies into messages."""

import os

# gRPC's core would write lines of its own into the log, for a failed handshake or for the start of the compiler.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
