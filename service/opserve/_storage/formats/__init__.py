"""The formats that opserve reads and writes: .npy, safetensors, JSON and the protocol's protobuf."""
