"""Turns a Hugging Face model into files of a models folder: the model, its tokenizer or labels, and a pipeline."""
