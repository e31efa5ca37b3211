"""The formats that opserve reads and writes: .npy, safetensors, Parquet, JSON and the protocol's protobuf."""
