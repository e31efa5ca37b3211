"""The file formats that opserve reads and writes as bytes: .npy, safetensors and JSON."""
