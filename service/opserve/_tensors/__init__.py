"""Handles decoded requests for ops and resident tensors: running an op, uploading, downloading and deleting.

Tables, pipelines and models also use its request controls, choice of back end, shared searches and write helpers.
"""
