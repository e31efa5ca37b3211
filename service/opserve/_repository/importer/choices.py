"""The flags of an import."""

from collections.abc import Mapping
from typing import NamedTuple

TEXT_TASKS = ("embed", "rerank", "classify-text", "regress-text")
IMAGE_TASKS = ("classify-image", "embed-image")
TASKS = (*TEXT_TASKS, *IMAGE_TASKS)
EMBEDDING_TASKS = ("embed", "embed-image")
POOLINGS = ("mean", "cls", "last")
PRECISIONS = ("fp32", "fp16")


class Choices(NamedTuple):
    """Those that are None are read from the model's files."""

    file: str | None = None
    task: str | None = None
    pooling: str | None = None
    max_length: int | None = None
    normalize: bool | None = None
    prompts: Mapping[str, str] = {}
    precision: str | None = None

    def flag_without_effect(self, task: str) -> str | None:
        """Return a flag that was given, but means nothing for a task."""
        if self.pooling and task not in EMBEDDING_TASKS:
            return "--pooling"
        if self.pooling == "last" and task == "embed-image":
            return "--pooling last"
        if self.normalize is not None and task not in EMBEDDING_TASKS:
            return "--normalize" if self.normalize else "--no-normalize"
        if self.max_length and task not in TEXT_TASKS:
            return "--max-length"
        if self.prompts and task not in TEXT_TASKS:
            return "--prompt"
        return None
