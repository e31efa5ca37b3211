"""The data folder: .npy snapshots, and SQLite for the catalogue and the log. docs/tensors.md gives the format."""
