"""Several processes as one server. Worker 0 is the owner: it alone has the writable tensors, the tables and the GPU."""
