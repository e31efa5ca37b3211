"""Turns a Hugging Face model into files of a models folder: the model, its tokenizer or labels, and a pipeline.

The graph is either the source's ONNX file (`onnx_copy`), or an export (`library`, `export`). Either way, `recipes`
writes the pipeline, and `check` runs it before `importer` moves anything into place.
"""
