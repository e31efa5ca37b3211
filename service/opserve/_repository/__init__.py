"""The models folder: which files are models and tables, and loading them."""
