"""The FastAPI app, its body forms, and the gRPC service. They only translate; `_server` does the rest."""
